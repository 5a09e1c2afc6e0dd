"""The manual's examples, in this process, with short runs and with stand-ins for large data."""

import re
import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from matplotlib.figure import Figure

from clients import data
from clients.data.dataset import Source
from clients.data.named import NAMED
from fl_app.run_folder import RunFolder
from simulations.engines import launcher
from simulations.engines.engine import Engine
from simulations.engines.fork_server import ForkServer
from tests.linear import LINEAR
from tests.support import ROOT, LocalGrid, run_app, sensor_log, table
from thinwire.cli import main
from thinwire.cli.arguments import make_parser
from thinwire_link import CompressionMod

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_APPS = ROOT / "docs" / "flower-apps.md"
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"\d[\d,.]*(?:×|%| [kMG]B)|\d+\.\d+")
NEEDS_MACHINES = re.compile(r"thinwire (server|device|run --federation)")
"""These are only parsed here. `test_real_federation.py` runs them."""
MODEL = (
    "def tiny(shape, classes):\n    from tests.own import small\n    return small(shape, classes)\n"
)


class ShortRuns(Engine):
    """Runs the real apps in a thread, for two short rounds. `made` has the run folders."""

    made = ()

    @contextmanager
    def started(self, values, log):
        config = self.config
        short = {"num-server-rounds": 3 if config.resume else 2, "local-steps": 8}
        if config.asynchronous:  # Its round is one node's update.
            short |= {"num-server-rounds": 8, "evaluate-every": 1}
        if config.model == "auto" and config.label:
            short["model"] = LINEAR
        self.made.append(RunFolder(config.path(values["output-dir"])))
        self.ended, other_end = socket.socketpair()
        with self.ended, ThreadPoolExecutor() as pool:
            self.thread = pool.submit(run_app, None, self.nodes, **values | short)
            self.thread.add_done_callback(lambda _: other_end.close())
            yield

    @property
    def handles(self):
        return [self.ended]

    def is_running(self):
        return not self.thread.done()


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with what the manual takes a user to have."""
    digits = data.load("digits")
    arrays = digits.x_train[:300], digits.y_train[:300], digits.x_test[:100], digits.y_test[:100]
    for name in ("mnist", "cifar10"):
        monkeypatch.setitem(NAMED, name, lambda: Source(*arrays))
    for name in ("mine", "test-samples"):
        np.savez(tmp_path / name, x=arrays[0], y=arrays[1])
    (tmp_path / "logs").mkdir()
    for device in range(2):
        sensor_log(device).to_csv(tmp_path / "logs" / f"device{device}.csv", index=False)
    (tmp_path / "my-run.toml").write_text("nodes = 2")
    (tmp_path / "my_models.py").write_text(MODEL)
    (tmp_path / "simulations").symlink_to(ROOT / "simulations")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THINWIRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(launcher, "ENGINES", dict.fromkeys(launcher.ENGINES, ShortRuns))
    # The figures are made, but blank ones are saved: `test_report.py` has them drawn.
    blank = partial(Figure.savefig, Figure((0.1, 0.1)))
    monkeypatch.setattr(Figure, "savefig", lambda _, *place, **options: blank(*place, **options))
    monkeypatch.setattr(ForkServer, "shared", lambda: None)
    monkeypatch.setattr(ShortRuns, "made", [])
    yield dict(zip(("x", "y", "x_test", "y_test"), arrays, strict=True), np=np)
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("thinwire ")]


def check_run(folder):
    """A run has learnt, and has sent fewer bytes if and only if it names a codec."""
    info, rounds = folder.info(), table(folder.path, "rounds")
    assert info["status"] == "finished"
    assert np.isfinite(rounds.loss).all()
    first, last = rounds.iloc[0], rounds.iloc[-1]
    assert last.loss < 0.93 * first.loss
    assert last.accuracy > first.accuracy + 0.1 or last.mae < 0.8 * first.mae
    sent = rounds[["bytes_up", "bytes_down", "bytes_peer"]].sum().sum()
    coded = {info["config"]["uplink"], info["config"]["downlink"]} != {"none"}
    assert (sent < rounds.bytes_uncompressed.sum()) == coded


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, desk, tmp_path):
    for language, text in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\w+\.(py|toml))\n", text):
            (tmp_path / file[1]).write_text(text)
        if language == "python" and page != OTHER_APPS:
            exec(compile(text, page.name, "exec"), desk)
        for line in commands(text) if language == "sh" else ():
            words = shlex.split(line, comments=True)[1:]
            arguments = make_parser().parse_args(words)
            if page.name in ("benchmarks.md", "fleet.md") or NEEDS_MACHINES.match(line):
                file = getattr(arguments, "file", None)
                assert file is None or file.is_file(), line
                continue
            assert main(words) == 0, line
            if out := getattr(arguments, "out", None):
                assert (tmp_path / out).exists() != ("--check" in words), line
    for folder in ShortRuns.made:
        check_run(folder)


def test_the_examples_for_other_flower_apps_train_one():
    """Each block is a part of an app. The test supplies the rest, and starts what it defines."""
    goals = np.random.default_rng(0).normal(size=(2, 100, 50)).astype(np.float32)
    weights, trained = [np.ones_like(goals[0])], []

    def train(message, context):
        [given] = message.content["arrays"].to_numpy_ndarrays()
        trained.append((given + goals[context.node_config["partition-id"]]) / 2)
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(trained[-1:]), "metrics": metrics})
        return Message(content, reply_to=message)

    def error(models):
        return np.abs(np.mean(models, axis=0) - goals.mean(axis=0)).mean()

    scope = {"train": train, "build_model": lambda seed: SimpleNamespace(get_weights=weights.copy)}
    app, started = ClientApp(mods=[CompressionMod()]), 0
    app.train()(train)
    for text in (code for kind, code in BLOCK.findall(OTHER_APPS.read_text()) if kind == "python"):
        trained.clear()
        scope["grid"] = LocalGrid(scope["app"] if "Consensus(" in text else app, len(goals))
        exec(text.replace('("norm.running_mean", "norm.running_var"),', ""), scope)
        if "strategy = Compressed(" in text:
            scope["strategy"].strategy.fraction_evaluate = 0
            scope["strategy"].start(scope["grid"], ArrayRecord(weights), 3)
            assert 0 < scope["strategy"].bytes_up < 3 * goals.nbytes / 8
        if trained:
            started += 1
            assert error(trained[-2:]) < 0.7 * error(weights), text
    assert started == 4


def sections(page):
    """Map the anchor of each heading to the text below it."""
    parts = re.split(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[1::2]]
    return dict(zip(anchors, parts[2::2], strict=True))


def test_each_figure_of_the_readme_stands_in_the_benchmark_that_its_line_links_to():
    """Figures that are in one line of the README are in one line of the benchmark."""
    benchmarks = sections(ROOT / "docs" / "benchmarks.md")
    lines = [line for line in PAGES[0].read_text().splitlines() if "Python 3" not in line]
    lines = [line for line in lines if FIGURE.search(line)]
    assert lines
    for line in lines:
        [anchor] = re.findall(r"benchmarks\.md#([\w-]+)", line)
        measured = [set(FIGURE.findall(row)) for row in benchmarks[anchor].splitlines()]
        assert any(set(FIGURE.findall(line)) <= row for row in measured), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in sections(target)
