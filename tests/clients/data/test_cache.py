from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clients.data import cache


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("THINWIRE_CACHE", str(tmp_path / "cache"))
    np.savez(tmp_path / "data.npz", x=np.zeros((20, 2)), y=np.arange(20) % 2)
    return tmp_path / "data.npz"


def test_many_loaders_prepare_once_and_map_the_same_file(path, monkeypatch):
    calls, prepare = [], cache.prepare
    monkeypatch.setattr(cache, "prepare", lambda *given: calls.append(1) or prepare(*given))
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(cache.load, [str(path)] * 4))
    assert len(calls) == 1
    assert len({dataset.x_train.base.filename for dataset in datasets}) == 1


def test_a_changed_file_is_prepared_again_and_an_open_map_stays_whole(path):
    before = cache.load(str(path))
    np.savez(path, x=np.ones((20, 2)), y=np.arange(20) % 2)
    assert cache.load(str(path)).x_train.all()
    assert not before.x_train.any()


def test_a_damaged_entry_is_prepared_again(path):
    digest = cache.load(str(path)).digest
    next(cache.cache_folder().glob("*/y_train.npy")).unlink()
    assert cache.load(str(path)).digest == digest


def test_a_home_that_cannot_be_written_gives_a_temporary_cache(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, so that not even root can write below it")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("THINWIRE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert len(cache.load("digits").y_test) == 360
    assert list(cache.cache_folder().glob("*/y_test.npy"))
    assert tmp_path not in cache.cache_folder().parents
