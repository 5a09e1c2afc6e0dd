"""Works on a large model's blocks in threads, with the same result for any number of them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

_MIN_VALUES = 2_000_000
_MAX_THREADS = 4
"""Each thread holds a copy of its block."""

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # Late, as its import sets a variable of OpenMP.

    return ThreadpoolController().select(user_api="blas")


def _count() -> int:
    return min(max((pool.num_threads for pool in _blas().lib_controllers), default=1), _MAX_THREADS)


@contextmanager
def over_blocks(values: int) -> Iterator[Map]:
    """Yield a `map` that has as many threads as BLAS had, for a model of so many values.

    BLAS itself is held to one thread meanwhile, as it may add in another order on more.
    """
    threads = _count() if values >= _MIN_VALUES else 1
    with _blas().limit(limits=1):
        if threads == 1:
            yield map
        else:
            with ThreadPoolExecutor(threads) as pool:
                yield pool.map
