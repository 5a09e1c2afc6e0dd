"""The first model, for nodes that cannot build all of it: which arrays they lack, and their coding.

An array is first rounded, unless the run must be exact, and then packed without loss. The rounded
model is the run's first model for the server too, so the rounding leaves no residual.
"""

import math
import zlib
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import saturate
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader, raw, sized, varint
from thinwire_link.protocol import app_arrays

_MIN_ROUNDED = 1024
_RANDOM_STEP = 0.5
"""In standard deviations. That takes about 3 bits, and adds 2% to the variance."""
_NOISE_EDGE = 1.15
_MANTISSA_BITS = 5
_HELD, _PLANES, _PALETTE = range(3)


def checksums(model: Weights) -> list[bytes]:
    """Return a CRC-32 of each array's name, type, shape and values."""
    labels = (f"{name} {array.dtype.name} {array.shape}".encode() for name, array in model.items())
    crcs = map(zlib.crc32, map(raw, model.values()), map(zlib.crc32, labels))
    return [crc.to_bytes(4, "little") for crc in crcs]


def probe_answer(initial: Weights) -> bytes:
    """Return a node's answer to a probe: the `checksums` of the first model that its app has."""
    return b"".join(checksums(app_arrays.for_link(initial, app_arrays.not_finite(initial))))


def rounded(array: NDArray) -> NDArray:
    """Return a large matrix of floats with fewer bits, and any other array as it is.

    A random initialization is rounded to multiples of half its standard deviation, which is as good
    a start. Any other matrix keeps 5 bits of each mantissa, so each value is within 1.6%.
    """
    if array.dtype.kind != "f" or array.ndim < 2 or array.size < _MIN_ROUNDED:
        return array
    wide = array.astype(np.promote_types(array.dtype, np.float32))
    if is_random(wide):
        step = wide.dtype.type(_RANDOM_STEP * wide.std())
        return saturate(np.rint(wide / step) * step + 0, array.dtype)
    mantissas, exponents = np.frexp(wide)
    scale = 2 ** (_MANTISSA_BITS + 1)
    with np.errstate(over="ignore"):
        return saturate(np.ldexp(np.rint(mantissas * scale) / scale, exponents), array.dtype)


def is_random(array: NDArray) -> bool:
    """Whether an array looks like independent draws: light tails, and no direction that stands out.

    Those have no singular value much over (√n + √m)·σ (Marchenko and Pastur, 1967).

    >>> noise = np.random.default_rng(0).normal(size=(200, 100))
    >>> is_random(noise), is_random(noise + 0.2)
    (True, False)
    """
    outputs = max(array.shape[0], array.shape[-1])
    matrix = array.reshape((outputs, -1) if outputs == array.shape[0] else (-1, outputs))
    peak = float(np.abs(matrix).max())
    if not 0 < peak < np.inf:
        return False
    matrix = np.asarray(matrix / peak)
    squares = np.square(matrix)
    variance = float(squares.mean())
    if np.square(squares).mean() > 3.6 * variance**2 or matrix.std() ** 2 < variance / 2:
        return False
    vector = np.asarray(np.random.default_rng(0).standard_normal(matrix.shape[1]), matrix.dtype)
    for _ in range(20):
        vector = (matrix @ (vector / np.linalg.norm(vector))) @ matrix
    edge = sum(map(math.sqrt, matrix.shape)) ** 2 * variance
    return bool(np.linalg.norm(vector) < _NOISE_EDGE * edge)


def pack(model: Weights, names: Collection[str]) -> bytes:
    """Return every bit of the named arrays. A repeat of an earlier array takes a few bytes."""
    parts: list[bytes] = []
    places: dict[tuple, int] = {}
    for place, (name, array) in enumerate(model.items()):
        if name not in names:
            parts.append(varint(_HELD))
            continue
        part = _packed(array)
        earlier = places.setdefault((array.dtype, array.shape, part), place)
        parts.append(part if earlier == place else varint(_PALETTE + place - earlier))
    return b"".join(parts)


def _packed(array: NDArray) -> bytes:
    words = np.frombuffer(raw(array), f"<u{array.itemsize}")
    if np.unique(words[:4096]).size <= 256 and (palette := np.unique(words)).size <= 256:
        indices = np.searchsorted(palette, words).astype(np.uint8)
        start = varint(_PALETTE) + varint(palette.size) + palette.tobytes()
        return start + _deflated(indices)
    planes = words.view(np.uint8).reshape(-1, array.itemsize).T
    return varint(_PLANES) + b"".join(map(_deflated, planes))


def _deflated(values: NDArray) -> bytes:
    packer = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    return sized(packer.compress(values.tobytes()) + packer.flush())


def unpack(payload: bytes, like: Weights, own: Weights) -> Weights:
    """Return the model of an untrusted payload. Arrays that it leaves out are the node's `own`."""
    reader = Reader(payload)
    arrays: list[NDArray] = []
    for place, (name, expected) in enumerate(like.items()):
        kind = reader.varint(_PALETTE + place)
        array: NDArray | None
        if kind in (_PLANES, _PALETTE):
            array = _unpacked(reader, kind, expected)
        else:
            array = own.get(name) if kind == _HELD else arrays[_PALETTE - kind]
        if array is None or (array.shape, array.dtype) != (expected.shape, expected.dtype):
            raise PayloadError(f"the node lacks array {name} of the first model")
        arrays.append(array)
    reader.finish()
    return dict(zip(like, arrays, strict=True))


def _unpacked(reader: Reader, kind: int, like: NDArray) -> NDArray:
    if kind == _PLANES:
        planes = [_inflated(reader, like.size) for _ in range(like.itemsize)]
        values = Reader(np.stack(planes, axis=1).tobytes())
        return values.raw(like.size, like.dtype).reshape(like.shape)
    palette = reader.raw(reader.varint(256), like.dtype)
    indices = _inflated(reader, like.size)
    if (indices >= palette.size).any():
        raise PayloadError("the first model holds an index outside its palette")
    return np.reshape(palette[indices], like.shape)


def _inflated(reader: Reader, size: int) -> NDArray:
    """Memory is taken only as data comes out, and DEFLATE makes at most 1032 bytes of one."""
    try:
        data = zlib.decompressobj(-15).decompress(reader.sized(), size + 1)
    except zlib.error:
        data = b""
    if len(data) != size:
        raise PayloadError("an array of the first model has the wrong number of bytes")
    return np.frombuffer(data, np.uint8)
