"""Integers as words of a fixed number of bits, lowest bit first."""

import numpy as np
from numpy.typing import NDArray

from thinwire_link.entropy.wire import Reader


def write_words(values: NDArray, bits: int) -> bytes:
    """Write the lowest `bits` bits of each integer, and pad the last byte with zeros.

    >>> write_words(np.array([1, -1, 2]), 4).hex()
    'f102'
    """
    rows = values.astype("<u8").reshape(-1, 1).view(np.uint8)[:, : (bits + 7) // 8]
    if bits % 8 == 0:
        return rows.tobytes()
    each = np.unpackbits(rows, axis=1, count=bits, bitorder="little")
    return np.packbits(each, bitorder="little").tobytes()


def read_words(reader: Reader, count: int, bits: int) -> NDArray[np.int64]:
    """Read `count` words, as two's complement.

    >>> read_words(Reader(bytes.fromhex("f102")), 3, 4)
    array([ 1, -1,  2])
    """
    data = np.frombuffer(reader.take((count * bits + 7) // 8), np.uint8)
    if bits % 8:
        each = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        data = np.packbits(each, axis=1, bitorder="little")
    rows = np.zeros((count, 8), np.uint8)
    rows[:, : (bits + 7) // 8] = data.reshape(count, (bits + 7) // 8)
    return signed(rows.view("<u8").ravel(), bits)


def signed(words: NDArray, bits: int) -> NDArray[np.int64]:
    """Return what the lowest `bits` bits of each word stand for, in two's complement."""
    return (words.astype(np.uint64) << np.uint64(64 - bits)).view(np.int64) >> (64 - bits)
