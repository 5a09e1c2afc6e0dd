"""The cache of machine code, on a small package that has the real `compiler.py`."""

import importlib
import os
import shutil
import sys

import numba
import pytest

from thinwire_link.entropy import compiler

KERNEL = "from tiny.entropy.compiler import compiled\n{}\n@compiled\ndef {}(): return {}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Unpack the package in a new folder, and return a function that calls one of another file."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "tiny"]:
            del sys.modules[name]

    def load(folder, value):
        forget()
        package = tmp_path / folder / "tiny"
        for part in ("codecs", "entropy"):
            (package / part).mkdir(parents=True, exist_ok=True)
        shutil.copy(compiler.__file__, package / "entropy")
        (package / "entropy" / "callee.py").write_text(KERNEL.format("", "inner", value))
        caller = KERNEL.format("from tiny.entropy.callee import inner", "outer", "inner()")
        (package / "codecs" / "caller.py").write_text(caller)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(package.parent)
            return importlib.import_module("tiny.codecs.caller").outer

    yield load
    forget()


def test_the_same_source_in_another_folder_is_not_compiled_again(load):
    first, second = load("first", 1), load("second", 1)
    assert (first(), second()) == (1, 1)
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_change_in_a_called_file_reaches_its_caller(load):
    assert load("same", 1)() == 1
    assert load("same", 22)() == 22


@pytest.mark.parametrize(("pattern", "kept"), [("*.nbi", 0), ("*.nbc", 0), ("*.*", 0.5)])
def test_a_file_that_a_power_cut_has_cut_short_is_made_again(load, tmp_path, pattern, kept):
    load("app", 1)()
    for path in (tmp_path / "cache").rglob(pattern):
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert load("app", 1)() == 1
    mended = load("app", 1)
    assert (mended(), len(mended.stats.cache_hits)) == (1, 1)


def test_it_compiles_where_no_cache_can_be_written(load, tmp_path):
    (tmp_path / "cache").write_text("a file, in which not even root can make a folder")
    function = load("app", 1)
    assert function() == 1
    assert function.signatures
    assert not list(tmp_path.rglob("*.nbi"))


def test_numbas_own_cache_folder_is_honoured(load, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert load("app", 1)() == 1
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbi")} == {"chosen"}


def test_no_setting_of_the_process_changes(load):
    before = dict(os.environ), dict(vars(numba.config))
    load("app", 1)
    assert (dict(os.environ), dict(vars(numba.config))) == before
