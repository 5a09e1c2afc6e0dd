"""What the command does before it starts Flower."""

import numpy as np
import pytest

from fl_app.experiment import Experiment
from simulations.settings import gather
from thinwire.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-c", "dataset=absent.npz"], "absent.npz: no such file"),
        (["-c", "uplink=uniform(bits=0)"], "uplink: uniform(bits=0): bits"),
        (["-c", "shards=absent"], "absent is not a folder"),
        (["-c", "shared-indices=absent.npy"], "absent.npy: No such file"),
        (["-c", "model=resnet"], "model: resnet needs images"),
        (["-c", "seed"], "KEY=VALUE"),
        (["--nodes", "2000"], "too few for 2000 nodes"),
        (["absent.toml"], "absent.toml: No such file"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(arguments, message, capsys, tmp_path):
    assert main(["run", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "run.json").write_text("earlier")
    assert main(["run", "--out", "."]) == 2
    assert "holds another run" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_partition_writes_the_shards_that_a_run_derives(capsys):
    settings = {"partition": "dirichlet(alpha=0.01)", "shared-per-class": "1", "seed": "4"}
    overrides = [part for pair in settings.items() for part in ("-c", "=".join(pair))]
    assert main(["partition", "--nodes", "12", "--out", "shards", *overrides]) == 0
    config, nodes = gather(None, {"shards": "shards", "seed": 4}, None)
    on_disk = Experiment(config).plan(nodes)
    derived = Experiment(gather(None, settings, 12)[0]).plan(12)
    for stored, expected in zip(on_disk.shards, derived.shards, strict=True):
        assert np.array_equal(stored.train, expected.train)
        assert np.array_equal(stored.evaluation, expected.evaluation)

    lines = capsys.readouterr().out.splitlines()
    shown = np.array([line.split() for line in lines[1:13]], int)
    assert np.array_equal(shown[:, 1:-1], derived.label_counts(10))
    assert any("less than one batch" in line for line in lines)
    assert main(["partition", "--out", "shards"]) == 2
