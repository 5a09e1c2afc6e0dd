"""Numba, for the few loops that cannot be vectorized."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.core import caching

_Function = TypeVar("_Function", bound=Callable)
_FOLDER = Path(__file__).parent


class _ByContent(caching.UserWideCacheLocator):  # type: ignore[misc]
    """Keeps machine code under a hash of this package's source, instead of its path.

    Flower unpacks an app into a new folder for each run, which would compile everything again.
    """

    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.rglob("*.py")))))

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return os.path.join("thinwire", cls.digest.hexdigest()[:16])

    @classmethod
    def from_function(cls, py_func: Callable, py_file: str) -> "_ByContent | None":
        if not Path(py_file).is_relative_to(_FOLDER):
            return None
        return cast(_ByContent | None, super().from_function(py_func, py_file))


caching.CacheImpl._locator_classes.insert(0, _ByContent)


def compiled(function: _Function) -> _Function:
    """Compile a function at its first call. It may not allocate, and so passes arrays for free."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "_nrt": False}
    return cast(_Function, numba.njit(**options)(function))
