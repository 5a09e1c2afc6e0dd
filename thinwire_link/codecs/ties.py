"""Finds tied weights, such as an embedding that is also the output layer, by their equal change."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, varint


def copies_in(arrays: Sequence[NDArray]) -> dict[int, int]:
    """Return the place of each float array that repeats an earlier one, with that one's place.

    Arrays of one repeated value, such as those that did not change, are left out.

    >>> a = np.arange(6.0).reshape(2, 3)
    >>> copies_in([a, 0 * a, -a, a, 0 * a])
    {3: 0}
    """
    seen: dict[tuple, list[int]] = {}
    copies = {}
    for place, array in enumerate(arrays):
        if array.dtype.kind != "f" or array.size < 2:
            continue
        sample = array.flat[:: 1 + array.size // 16].tobytes()
        alike = seen.setdefault((array.shape, array.dtype, sample), [])
        if alike and array.min() == array.max():
            continue
        if equal := [n for n in alike if np.array_equal(arrays[n], array)]:
            copies[place] = equal[0]
        else:
            alike.append(place)
    return copies


def write(copies: dict[int, int]) -> bytes:
    """Write their number, and then each pair of places."""
    return b"".join(map(varint, [len(copies), *(n for pair in copies.items() for n in pair)]))


def read(reader: Reader, like: Sequence[NDArray]) -> dict[int, int]:
    """Read untrusted pairs of places."""
    count, last = reader.varint(len(like)), len(like) - 1
    copies = {reader.varint(last): reader.varint(last) for _ in range(count)}
    if any(
        (like[a].shape, like[a].dtype) != (like[b].shape, like[b].dtype) for a, b in copies.items()
    ):
        raise PayloadError("the payload ties arrays of different shapes")
    return copies
