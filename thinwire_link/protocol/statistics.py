"""Batch-norm statistics: how they are found in a model, and coded in a share of a budget.

A layer's output depends on its mean only in units of σ, and on its variance only by its ratio to
the true one. So those are what is quantized, in one step. A variance is moved by adding to the bits
of its float, which is close to adding to its logarithm: it stays positive, on any CPU alike.
"""

import math
import re
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import COARSE_STATISTICS, saturate
from thinwire_link.codecs.lowrank.portable import power_of_two
from thinwire_link.codecs.lowrank.vectors import code_number, code_vector, quantize
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights, check_finite
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.wire import Reader, raw, signed_varint
from thinwire_link.protocol.layout import Pairs

MAX_COUNTER = 16
"""An integer array of at most so many values is taken for counters, which move in every round."""

_LOG_STEPS = range(-32, 80, 3)
"""The steps that are tried, as eighths of an octave. The finest is σ/16."""
_BITS_A_UNIT = 24_204_406
"""2²³ · 2/ln 2: what a float's bits grow by when its square root grows by the factor e."""
_LEAST, _MOST = np.array([2.0**-40, 2.0**120], np.float32).view(np.int32)
_EPSILON = 1e-6
_PENALTY = 0.05
_FLAT = np.ones(1)
_TRAINED = re.compile("weight|bias|gamma|beta|scale")
_VARIANCE = re.compile(r"(?<![a-z])(variance|var)(?![a-z])")


def find(model: Weights) -> Pairs:
    """Return a model's statistics: by name, or else by their place among unnamed arrays.

    >>> ones, zeros = np.ones(4), np.zeros(4)
    >>> find({"norm.running_var": ones, "norm.running_mean": zeros})
    (('norm.running_mean', 'norm.running_var'),)
    >>> find({"0": ones, "1": zeros, "2": zeros, "3": ones})
    (('2', '3'),)
    """
    named = [(_VARIANCE.sub("mean", name), name) for name in model if _VARIANCE.search(name)]
    if found := tuple(pair for pair in named if pair[0] in model and _is_pair(model, *pair)):
        return found
    names = list(model)
    return tuple(
        (names[n - 1], names[n]) for n in range(1, len(names)) if _ends_pair(model, names, n)
    )


def doubtful(model: Weights) -> frozenset[str]:
    """Return vectors of ones that follow one of zeros alone: a variance, or a layer's scale."""
    names = list(model)
    sizes = [0, 0, *(a.size if a.ndim == 1 else 0 for a in model.values()), 0]
    return frozenset(
        name
        for n, name in enumerate(names)
        if name.isdecimal() and sizes[n] != sizes[n + 1] == sizes[n + 2] != sizes[n + 3]
        if sizes[n + 2] and (model[name] == 1).all() and not model[names[n - 1]].any()
    )


def _is_pair(model: Weights, mean: str, variance: str) -> bool:
    first = model[mean]
    second = model[variance]
    floats = first.dtype.kind == second.dtype.kind == "f"
    return floats and first.shape == second.shape and first.size > 0 and bool((second >= 0).all())


def _ends_pair(model: Weights, names: list[str], place: int) -> bool:
    variance = model[names[place]]
    if (
        _TRAINED.search(names[place])
        or variance.ndim != 1
        or not _is_pair(model, names[place - 1], names[place])
    ):
        return False
    before = [model[name] for name in names[max(place - 3, 0) : place]]
    after = model[names[place + 1]] if place + 1 < len(names) else np.zeros((0, 0))
    if after.ndim == 0 and after.dtype.kind == "i":  # PyTorch counts the batches there.
        return True
    if len(before) < 2 or before[-2].shape != variance.shape or not variance.all():
        return False
    if after.shape != variance.shape:  # Keras' statistics end a layer's vectors.
        return True
    fresh = zip([*before, variance], (1, 0, 0, 1), strict=False)
    return len(before) == 3 and all((array == value).all() for array, value in fresh)


def encode(changed: Weights, base: Weights, pairs: Pairs, room: int) -> bytes:
    """Return the `changed` arrays, with the statistics as finely as `room` bytes allow.

    Counters go as differences, and all other arrays as they are. With no room, no statistic moves.
    """
    pairs, others = _split(changed, pairs)
    start = bytes([COARSE_STATISTICS]) + b"".join(_write(changed[n], base[n]) for n in others)
    means, variances = _joined(base | changed, pairs)
    old_means, old_variances = _joined(base, pairs)
    wanted = ((_bits(variances) - _bits(old_variances)) / _BITS_A_UNIT).astype(np.float32)
    first, second = np.zeros((2, means.size), np.int32)
    stream = _stream(0, (0, first), (0, second), 16) or b""
    for log_step in _LOG_STEPS if pairs and room > len(stream) else ():
        step = power_of_two(log_step)
        spread = quantize(wanted, step, _FLAT, _PENALTY, first)[0]
        sigmas = _sigmas(_moved(old_variances, first, step))
        shifts = saturate((means.astype(np.float64) - old_means) / sigmas, np.dtype(np.float32))
        shift = quantize(shifts, step, _FLAT, _PENALTY, second)[0]
        if found := _stream(log_step, (spread, first), (shift, second), room + len(stream)):
            stream = found
            break
    return start + stream + zlib.crc32(start + stream).to_bytes(4, "little")


def decode(payload: bytes, base: Weights, changed: Sequence[str], pairs: Pairs) -> Weights:
    """Return the arrays of an untrusted payload."""
    if zlib.crc32(payload[:-4]) != int.from_bytes(payload[-4:], "little"):
        raise PayloadError("the statistics are cut or altered: their checksum does not match")
    reader = Reader(payload[1:-4])
    pairs, others = _split(changed, pairs)
    arrays = {name: _read(reader, base[name]) for name in others}
    coder, buffer = arithmetic.start_reading(reader.rest())
    log_step = code_number(coder, buffer, 0, 24.0)
    if abs(log_step) > _LOG_STEPS.stop:
        raise PayloadError("the statistics hold a step outside its range")
    means, variances = _joined(base, pairs)
    spreads, shifts = np.zeros((2, means.size), np.int32)
    for symbols in (spreads, shifts):
        code_vector(coder, buffer, symbols, code_number(coder, buffer, 0, 12.0), _FLAT)
    arithmetic.finish_reading(coder, buffer)
    step = power_of_two(log_step)
    variances = _moved(variances, spreads, step)
    means = means + shifts * step * _sigmas(variances)
    start = 0
    for pair in pairs:
        part = slice(start, start + base[pair[0]].size)
        start = part.stop
        for name, values, symbols in zip(pair, (means, variances), (shifts, spreads), strict=True):
            old = base[name]
            shape = base[name].shape
            new = saturate(values[part], old.dtype).reshape(shape)
            arrays[name] = np.where(symbols[part].reshape(shape), new, old)
    for name, array in arrays.items():
        check_finite(name, array)
    return arrays


def _split(changed: Sequence[str] | Weights, pairs: Pairs) -> tuple[Pairs, list[str]]:
    names = {name for pair in pairs for name in pair}
    moved = tuple(pair for pair in pairs if pair[0] in changed or pair[1] in changed)
    return moved, [name for name in changed if name not in names]


def _joined(model: Weights, pairs: Pairs) -> list[NDArray]:
    parts = ([np.zeros(0), *(model[pair[side]] for pair in pairs)] for side in (0, 1))
    return [saturate(np.concatenate(part, axis=None), np.dtype(np.float32)) for part in parts]


def _bits(variances: NDArray) -> NDArray:
    return variances.view(np.int32).clip(_LEAST, _MOST).astype(np.float64)


def _moved(variances: NDArray, symbols: NDArray, step: float) -> NDArray:
    bits = _bits(variances) + symbols * float(math.floor(step * _BITS_A_UNIT))
    return np.asarray(bits.clip(_LEAST, _MOST), np.int32).view(np.float32)


def _sigmas(variances: NDArray) -> NDArray:
    return np.sqrt(variances.astype(np.float64) + _EPSILON)


def _stream(
    log_step: int, spreads: tuple[int, NDArray], shifts: tuple[int, NDArray], capacity: int
) -> bytes | None:
    coder, buffer = arithmetic.start_writing(capacity)
    code_number(coder, buffer, log_step, 24.0)
    for log_norm, symbols in (spreads, shifts):
        code_vector(coder, buffer, symbols, code_number(coder, buffer, log_norm, 12.0), _FLAT)
    return arithmetic.finish_writing(coder, buffer)


def _is_counter(array: NDArray) -> bool:
    """Whether an array is a few signed integers."""
    return array.dtype.kind == "i" and array.size <= MAX_COUNTER


def _write(array: NDArray, base: NDArray) -> bytes:
    if not _is_counter(base):
        return raw(array)
    return b"".join(map(signed_varint, (array.ravel() - base.ravel()).tolist()))


def _read(reader: Reader, base: NDArray) -> NDArray:
    if not _is_counter(base):
        return reader.raw(base.size, base.dtype).reshape(base.shape)
    steps = np.array([reader.signed_varint(2**63 - 1) for _ in range(base.size)], np.int64)
    return np.reshape(base.ravel() + steps.astype(base.dtype), base.shape)
