"""A device's versions, when its power is cut at any step of a switch."""

import itertools
import os
import sys

import pytest

from fl_app.shelf import MODEL, TASK, Orders, Shelf, Verdict, Version


def switch(shelf, number, uses="shared"):
    with shelf.adding(Version(number=number, verdict=Verdict(uses=uses))) as folder:
        for name in (MODEL, TASK):
            (folder / name).write_text(str(number))
    shelf.prune(needed=0)
    shelf.obey(Orders(newest=number))


def dies_at(step, work):
    """Run `work` in a child that ends before its `step`-th use of the disk. Say whether it did."""
    if not (child := os.fork()):
        uses = itertools.count()
        events = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
        sys.addaudithook(lambda event, _: event in events and next(uses) == step and os._exit(1))
        try:
            work()
        finally:
            os._exit(0)
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path):
    shelf = Shelf(tmp_path)
    for number in range(1, 6):
        switch(shelf, number)
    outcomes = set()
    for step in itertools.count():
        old, new = shelf.in_use().number, 6 + step
        has_died = dies_at(step, lambda: switch(shelf, new))  # noqa: B023
        used = shelf.in_use().number
        assert used in (old, new)
        assert {(shelf.folder(used) / name).read_text() for name in (MODEL, TASK)} == {str(used)}
        assert (tmp_path / MODEL).read_text() in (str(old), str(new))
        shelf.obey(shelf.orders())  # As a device does when it starts.
        assert (tmp_path / MODEL).read_text() == str(used)
        outcomes.add((has_died, used == new))
        if not has_died:
            break
        switch(shelf, new)
    assert outcomes == {(True, False), (True, True), (False, True)}
    assert len(list((tmp_path / "models/default").glob("[0-9]*"))) == 5


def test_a_rollback_skips_a_version_that_was_worse_here(tmp_path):
    shelf = Shelf(tmp_path)
    for number, uses in enumerate(["shared", "previous", "personal"], 1):
        switch(shelf, number, uses)
    shelf.obey(Orders(newest=3, withdrawn=[3]))
    assert (tmp_path / MODEL).read_text() == "1"


def test_a_model_from_a_release_without_versions_is_version_0(tmp_path):
    for name in (MODEL, TASK):
        (tmp_path / name).write_text("old")
    shelf = Shelf(tmp_path)
    assert shelf.folder_in_use() == tmp_path
    shelf.adopt()
    switch(shelf, 1)
    shelf.obey(Orders(newest=1, withdrawn=[1]))
    assert (tmp_path / MODEL).read_text() == "old"
