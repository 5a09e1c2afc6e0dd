"""Compiles the loops that cannot be vectorized with Numba, and caches their machine code.

Numba caches a function beside its source file, until that one file changes. But Flower unpacks an
app into a new folder for each run, and our functions call those of other files. So Numba is given
a copy of the file, in a cache folder that is named by the hash of all the codecs' source.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache

_Function = TypeVar("_Function", bound=Callable)
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("codecs/**/*.py"), *_PACKAGE.glob("entropy/*.py")])
_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:16]

variable = cast(Callable[[int], int], np.int64)
"""Wraps a constant argument, for which Numba would compile the function that is called again."""


class _Cache(FunctionCache):  # type: ignore[misc]
    """A function's cache, which starts afresh if a file of it is damaged, as by a power cut."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            self.flush()
            return None


def compiled(function: _Function, **options: bool) -> _Function:
    """Compile a function of `codecs/` or `entropy/` at its first call, with Numba's `options`."""
    jit = numba.njit(nogil=True, error_model="numpy", **options)
    try:
        copy = _cached_copy(Path(function.__code__.co_filename))
        function.__code__ = function.__code__.replace(co_filename=str(copy))
        dispatcher = jit(function)
        dispatcher._cache = _Cache(function)  # What `cache=True` does, with Numba's own class.
        return cast(_Function, dispatcher)
    except (OSError, RuntimeError):  # No cache can be written, so each process compiles.
        return cast(_Function, jit(function))


def inlined(function: _Function) -> _Function:
    """Compile a function that makes no array into its callers, without counting references."""
    return compiled(function, forceinline=True, _nrt=False)


def reordered(function: _Function) -> _Function:
    """Compile a loop whose sums may be taken in any order. Only a sender may use its result."""
    return compiled(function, fastmath=True)


def _cached_copy(source: Path) -> Path:
    cache = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    copy = Path(cache, "thinwire-link", _HASH).expanduser() / source.relative_to(_PACKAGE)
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
    return copy
