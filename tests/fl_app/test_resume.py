"""Case 16: a run that is killed and resumed, by the real ServerApp and ClientApp."""

import codecs
import errno
import io
import os
import shutil
import zipfile

import numpy as np
import pytest

from clients import data
from fl_app.checkpoints import state_file
from fl_app.checkpoints.checkpoint import Checkpoint, locked
from fl_app.checkpoints.checkpointer import Checkpointer, DeviceCheckpointer
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.run_folder import RunFolder
from simulations.settings import gather_resumed
from tests import own
from tests.linear import LINEAR
from tests.support import files_of, run_app, same_results
from thinwire_link.common.errors import InputError

COMMON = {
    "model": "tests.own:small(dropout=0.2, batch_norm=true)",
    "num_server_rounds": 5,
    "local_steps": 2,
    "optimizer": "adam",
    "optimizer_state": "kept",
    "checkpoint_share": 1,
    "node_evaluation": "classes",
}
CODECS = {"uplink": "topk(k=50)", "downlink": "qsgd"}
MODES = {
    "fedavg": {**CODECS, "fraction_train": 0.5, "patience": 5},
    "catching up": {
        "uplink": "budget(bytes=300)",
        "downlink": "budget(bytes=300)",
        "fraction_train": 0.25,
    },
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
def test_a_resumed_run_ends_as_an_uninterrupted_one(mode, tmp_path, request):
    settings = COMMON | mode
    run_app(tmp_path / "whole", **settings | {"checkpoint_share": 0})
    kill(tmp_path / "cut", 4, **settings)
    assert Checkpoint(RunFolder(tmp_path / "cut")).round == 3
    if mode is MODES["fedavg"]:
        request.getfixturevalue("fresh_models")
    run_app(tmp_path / "cut", resume=True, **settings)
    assert same_results(tmp_path / "whole", tmp_path / "cut")
    assert RunFolder(tmp_path / "cut").info()["status"] == "finished"


SMALL = {"model": LINEAR, "local_steps": 1, "checkpoint_share": 1, "nodes": 2, **CODECS}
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
    real, seen = DeviceCheckpointer.after_round, []

    def as_deployed(self, number, last, paused):
        self.timer.is_due = lambda: number == 1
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


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def refused(out, message, **changes):
    """Resuming raises, and changes no file."""
    before = files_of(out)
    with pytest.raises(InputError, match=message):
        run_app(out, resume=True, **SMALL | {"num_server_rounds": 4} | changes)
    assert files_of(out) == before


@pytest.mark.parametrize("saved", [True, False], ids=["saved", "no round saved"])
def test_changes_are_refused_and_change_no_file(copy, saved, tmp_path):
    if not saved:
        (copy / "checkpoint" / "manifest.json").unlink()
    refused(copy, "seed: the run has 0, and cannot be resumed with 1", seed=1)
    refused(copy, "has already made 3 rounds", num_server_rounds=2)
    refused(copy, "nodes: the run has 2, not 3", nodes=3)
    digits = data.load("digits")
    np.savez(tmp_path / "other.npz", x=digits.x_train, y=digits.y_train)
    refused(copy, "made with other data", dataset=str(tmp_path / "other.npz"))
    with locked(copy / "checkpoint", RunFolder(copy)):
        refused(copy, "still going")


def test_a_model_whose_code_has_changed_is_refused(tmp_path, monkeypatch, request):
    run_app(tmp_path, **SMALL | {"model": "tests.own:small"})
    request.getfixturevalue("fresh_models")
    monkeypatch.setattr(own.small, "__defaults__", (0.5, False))
    refused(tmp_path, "model: its layers or shapes are not", model="tests.own:small")
    (tmp_path / "checkpoint" / "manifest.json").unlink()
    refused(tmp_path, "model: its layers or shapes are not", model="tests.own:small")


def test_a_file_that_a_setting_names_must_not_change(tmp_path):
    (schedule := tmp_path / "schedule.csv").write_text("0\n1\n")
    settings = {"schedule": str(schedule), "checkpoint_share": 0}
    run_app(tmp_path / "run", **SMALL | settings)
    schedule.write_text("1\n0\n")
    refused(tmp_path / "run", "schedule: its file is not the one the run started with", **settings)


def test_tables_that_an_editor_has_saved_again_are_resumed_whole(whole, tmp_path):
    run_app(tmp_path, **SMALL | {"num_server_rounds": 2})
    for name, start in (("rounds", b""), ("nodes", codecs.BOM_UTF8), ("shards", b"")):
        path = tmp_path / f"{name}.csv"
        path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    run_app(tmp_path, resume=True, **SMALL)
    assert same_results(whole, tmp_path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rounds.csv", lambda lines: lines[:2]),
        ("rounds.csv", lambda lines: [lines[0], *reversed(lines[1:])]),
        ("rounds.csv", lambda lines: [line.replace(b",", b";") for line in lines]),
        ("nodes.csv", lambda lines: [lines[0], *sorted(lines[1:], key=lambda line: line[2:3])]),
        ("nodes.csv", lambda lines: [line.replace(b"trained", b'"trained"') for line in lines]),
        ("nodes.csv", lambda lines: []),
    ],
)
def test_a_table_that_was_changed_otherwise_is_refused_by_name(copy, name, change):
    (copy / name).write_bytes(b"".join(change((copy / name).read_bytes().splitlines(True))))
    refused(copy, name)


def zipped(tree):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("state.json", tree)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("start.json", b"{}"),
        ("start.json", b"[]"),
        ("start.json", b'{"format": 1, "config": {"seed": 0}, "nodes": "2"}'),
        ("start.json", b"[" * 100_000),
        ("manifest.json", b'{"format": 1}'),
        ("manifest.json", b'{"format": 1, "round": 3, "parts": {}, "tables": {}}'),
        ("server.3.zip", b"cut"),
        ("server.3.zip", zipped('["dict", []]')),
        ("server.3.zip", zipped('["dict", [["roster", ["array", "absent.npy"]]]]')),
        ("node1.3.zip", zipped("7")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_checkpoint_is_named_in_one_line(copy, name, content):
    (copy / "checkpoint" / name).write_bytes(content)
    refused(copy, rf"\A.*{name} is damaged: .*\Z")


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
