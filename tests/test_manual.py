"""The manual's examples, in this process, with short runs and with stand-ins for large data."""

import re
import shlex
import sys

import numpy as np
import pytest

from clients import data
from clients.data.dataset import Source
from clients.data.named import NAMED
from fl_app.run_folder import RunFolder
from simulations.engines import launcher
from tests.support import ROOT, run_app
from thinwire.cli import main
from thinwire.cli.arguments import make_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS_MACHINES = re.compile(r"thinwire (server|device|run --federation)")
"""These are only parsed here. `test_real_federation.py` runs them."""
MODEL = (
    "def tiny(shape, classes):\n    from tests.own import small\n    return small(shape, classes)\n"
)


def launch(config, nodes, **_):
    values = config.as_run_config() | {
        "num-server-rounds": 2 if config.resume else 1,
        "local-steps": 1,
    }
    out = config.output_dir or RunFolder.claim("", "", by="flwr.log").path
    values |= {"model": "tests.own:small"} if config.model == "auto" and config.label else {}
    run_app(out, nodes, **values | {"output-dir": str(out)})
    return RunFolder(config.path(str(out)))


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with what the manual takes a user to have."""
    digits = data.load("digits")
    arrays = digits.x_train[:300], digits.y_train[:300], digits.x_test[:100], digits.y_test[:100]
    for name in ("mnist", "cifar10"):
        monkeypatch.setitem(NAMED, name, lambda: Source(*arrays))
    for name in ("mine", "test-samples"):
        np.savez(tmp_path / name, x=arrays[0], y=arrays[1])
    (tmp_path / "my-run.toml").write_text("nodes = 2")
    (tmp_path / "my_models.py").write_text(MODEL)
    (tmp_path / "simulations").symlink_to(ROOT / "simulations")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THINWIRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr(
        launcher, "launch_series", lambda configs, n, **_: [launch(c, n) for c in configs]
    )
    yield dict(zip(("x", "y", "x_test", "y_test"), arrays, strict=True), np=np)
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("thinwire ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, desk, tmp_path):
    for language, text in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\w+\.(py|toml))\n", text):
            (tmp_path / file[1]).write_text(text)
        if language == "python":
            # Those of other Flower apps are parts of a program, and run in examples/flower_app.
            code = compile(text, page.name, "exec")
            if page.name != "flower-apps.md":
                exec(code, desk)
        for line in commands(text) if language == "sh" else ():
            words = shlex.split(line, comments=True)[1:]
            if page.name == "benchmarks.md" or NEEDS_MACHINES.match(line):
                file = getattr(make_parser().parse_args(words), "file", None)
                assert file is None or file.is_file(), line
            else:
                assert main(words) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
