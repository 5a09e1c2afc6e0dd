"""Case 16: a run that is killed and resumed, by the real ServerApp and ClientApp."""

import errno
import os
import shutil

import pytest

from fl_app.checkpoints import state_file
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.checkpoints.checkpointer import Checkpointer
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.run_folder import RunFolder
from simulations.settings import gather_resumed
from tests.support import run_app, same_results
from thinwire_link.common.errors import InputError

COMMON = {
    "model": "tests.own:small(dropout=0.2, batch_norm=true)",
    "num_server_rounds": 7,
    "local_steps": 2,
    "optimizer": "adam",
    "optimizer_state": "kept",
    "checkpoint_share": 1,
    "node_evaluation": "classes",
}
CODECS = {"uplink": "topk(k=50)", "downlink": "qsgd"}
MODES = {
    "fedavg": {**CODECS, "fraction_train": 0.5, "patience": 5},
    "asynchronous": {
        **CODECS,
        "strategy": "parameter-server",
        "asynchronous": True,
        "node_speeds": "lognormal",
        "buffer_size": 2,
    },
    "consensus": {"strategy": "consensus", "uplink": "qsgd", "max_lag": 1, "node_speeds": "1,0.3"},
    "centralized": {"strategy": "centralized"},
}


class Killed(BaseException):
    pass


def killed_at(monkeypatch, target, name, count, error=Killed):
    """Let a function work `count` times, and then fail for good."""
    real, calls = getattr(target, name), iter(range(count))

    def failing(*arguments, **options):
        if next(calls, None) is None:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(target, name, failing)


def kill(out, count, target=Checkpoint, name="save", **settings):
    with pytest.MonkeyPatch.context() as patch:
        killed_at(patch, target, name, count)
        with pytest.raises(Killed):
            run_app(out, **settings)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_resumed_run_ends_as_an_uninterrupted_one(mode, tmp_path):
    settings = COMMON | mode
    run_app(tmp_path / "whole", **settings | {"checkpoint_share": 0})
    kill(tmp_path / "cut", 5, **settings)
    assert Checkpoint(RunFolder(tmp_path / "cut")).round == 4
    run_app(tmp_path / "cut", resume=True, **settings)
    assert same_results(tmp_path / "whole", tmp_path / "cut")
    assert RunFolder(tmp_path / "cut").info()["status"] == "finished"


SMALL = {"model": "tests.own:small", "local_steps": 1, "checkpoint_share": 1, "nodes": 2, **CODECS}
SMALL |= {"num_server_rounds": 3, "node_evaluation": "none"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run_app(out := tmp_path_factory.mktemp("whole"), **SMALL)
    return out


def test_kills_at_any_write_and_a_full_disk_change_nothing(whole, tmp_path):
    kill(tmp_path, 0, **SMALL)
    for count, name in ((6, "fsync"), (15, "fsync"), (3, "replace")):
        kill(tmp_path, count, os, name, resume=True, **SMALL)
    with (tmp_path / "rounds.csv").open("a") as rounds:
        rounds.write("2,0.5")
    with pytest.MonkeyPatch.context() as patch:
        killed_at(patch, state_file, "write", 1, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(OSError, match="No space"):
            run_app(tmp_path, resume=True, **SMALL)
    assert "No space" in RunFolder(tmp_path).info()["error"]
    run_app(tmp_path, resume=True, **SMALL)
    assert same_results(whole, tmp_path)
    assert "error" not in RunFolder(tmp_path).info()
    assert len(list((tmp_path / "checkpoint").glob("*.zip"))) == 3


def test_on_devices_a_round_is_recorded_only_once_it_is_saved(whole, tmp_path, monkeypatch):
    real, seen = Checkpointer.after_round, []

    def as_deployed(self, number, last):
        self.deployed, self.timer.is_due = True, lambda: number == 1
        seen.append(len(RunFolder(tmp_path).rows("rounds")))
        return real(self, number, last=last)

    monkeypatch.setattr(Checkpointer, "after_round", as_deployed)
    run_app(tmp_path, **SMALL)
    assert (seen, Checkpoint(RunFolder(tmp_path)).round) == ([0, 0, 2, 2], 3)
    assert same_results(whole, tmp_path)


def test_a_finished_run_can_be_made_longer(whole, tmp_path):
    run_app(tmp_path, **SMALL | {"num_server_rounds": 2})
    run_app(tmp_path, resume=True, **SMALL)
    assert same_results(whole, tmp_path)


def test_changes_are_refused_and_cost_nothing(whole, tmp_path, monkeypatch):
    out = shutil.copytree(whole, tmp_path / "run")
    before = (out / "rounds.csv").read_bytes()
    for change, message in (
        ({"seed": 1}, "seed: the run has 0, and cannot be resumed with 1"),
        ({"num_server_rounds": 2}, "has already made 3 rounds"),
        ({"nodes": 3}, "nodes: the run has 2, not 3"),
    ):
        with pytest.raises(InputError, match=message):
            run_app(out, resume=True, **SMALL | change)
    from tests import own

    monkeypatch.setattr(own.small, "__defaults__", (0.5, False))
    with pytest.raises(InputError, match="model: its layers or shapes are not"):
        run_app(out, resume=True, **SMALL)
    with Checkpoint(RunFolder(out)).held(), pytest.raises(InputError, match="still going"):
        run_app(out, resume=True, **SMALL)
    assert (out / "rounds.csv").read_bytes() == before


def test_a_folder_without_a_checkpoint_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        gather_resumed(tmp_path, {})
    RunFolder(tmp_path).update_info(status="interrupted")
    with pytest.raises(InputError, match="has no checkpoint"):
        gather_resumed(tmp_path, {})


def test_saving_keeps_within_its_share():
    now = [0.0]
    timer, saves = CheckpointTimer(0.1, guess=1, clock=lambda: now[0]), 0
    for _ in range(100):
        now[0] += 1
        if timer.is_due():
            with timer.timing():
                now[0], saves = now[0] + 1, saves + 1
        assert timer.spent <= 0.1 * now[0]
    assert saves == 11
