"""A run's model as a LiteRT file, which is checked in the interpreter against the Keras model."""

import itertools
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.models import saved
from clients.models.from_python import custom_objects_of
from fl_app.run_folder import ALARMS, MODEL, TASK, RunFolder
from thinwire_link.common.errors import InputError, describe, one_line

FILE = "model.tflite"
_SAMPLES = 16
_TOLERANCE, _TOLERANCE_16_BIT = 1e-3, 5e-2
"""How far an output may be from Keras', as a share of that output's range over the probes."""
_ROUNDING = 2.0**-21
"""Four times the relative spacing of float32."""


@dataclass(frozen=True)
class Probe:
    """Made-up samples, Keras' answers, and how far rounding the samples moves each output."""

    x: NDArray
    y: NDArray
    noise: NDArray


def files(folder: RunFolder) -> Iterator[tuple[str, bytes]]:
    """Yield `model.tflite` and what reads a table for it, of a run or of a device's version.

    Raise `InputError` if LiteRT would not predict as Keras does.
    """
    if not (path := folder.path / MODEL).is_file():
        raise InputError(f"{folder.path} has no {MODEL}")
    saved.check(path, remote=False)
    with _silence():
        model = _load(path)
        if len(model.inputs) > 1:  # Its last layer takes the inputs joined.
            model = model.layers[-1]
        try:
            content = _checked_conversion(model)
        except Exception as error:
            raise InputError(f"{path} cannot become a LiteRT model: {_cause(error)}") from error
    yield FILE, content
    yield TASK, json.dumps(folder.description(), indent=2).encode()
    if (folder.path / ALARMS).exists():
        yield ALARMS, (folder.path / ALARMS).read_bytes()


@contextmanager
def _silence() -> Iterator[None]:
    """Discard all output. The converter's native code writes straight to the file descriptors."""
    streams = (sys.stdout, sys.stderr)
    for stream in streams:
        stream.flush()
    kept = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "wb") as sink, warnings.catch_warnings(action="ignore"):
            for number in kept:
                os.dup2(sink.fileno(), number)
            yield
    finally:
        for stream in streams:
            stream.flush()
        for number, copy in kept.items():
            os.dup2(copy, number)
            os.close(copy)


def _load(path: Path) -> Any:
    from clients.backend import keras

    try:
        return keras.saving.load_model(path, custom_objects_of(), compile=False, safe_mode=True)
    except Exception as error:
        cause = _cause(error)
        if own := re.search(r"Could not locate (?:class|function) '([^']*)'", str(error)):
            cause = (
                f"it needs your own {one_line(own[1])}, and a run folder holds no code; call "
                "simulations.export.export from a script that defines or imports it"
            )
        elif "safe_mode" in str(error):
            cause = (
                "it has a Lambda layer or other stored code, which Keras' safe mode does not run; "
                "use keras.ops or a layer class instead"
            )
        raise InputError(f"{path} cannot be loaded: {cause}") from error


def _cause(error: Exception) -> str:
    """Return an error as one short line. The converter's own has the whole graph."""
    text = re.sub(r"\x1b\[\d+m", "", describe(error))
    if lacking := sorted({*re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex", text)}):
        return f"it needs operations that plain LiteRT lacks: {', '.join(lacking)}"
    first = re.search(r"error: (?:loc\(.*?\): )?(.*)", text)
    return one_line(first[1] if first else text, 300)


def _checked_conversion(model: Any) -> bytes:
    """Return the first conversion that passes the check."""
    probes = list(_probes(model))
    tolerance = _TOLERANCE_16_BIT if _widen_to_float32(model) else _TOLERANCE
    with suppress(Exception):
        return _checked(_convert(model, one_by_one=False), probes, tolerance)
    return _checked(_convert(model, one_by_one=True), probes, tolerance)


def _widen_to_float32(model: Any) -> bool:
    """Take mixed precision off, as LiteRT has no kernels for it. Return whether there was any."""
    mixed = [n for n in model._flatten_layers() if n.dtype_policy.name.startswith("mixed_")]
    for layer in mixed:
        layer.dtype_policy = "float32"
    return bool(mixed)


def _convert(model: Any, *, one_by_one: bool) -> bytes:
    """Return a model of LiteRT's built-in operations, from a batch `x` of any size to `y`.

    With `one_by_one`, it loops over the batch: recurrent layers convert only at a fixed batch size.
    """
    from clients.backend import keras, tf

    def answer(x: Any) -> Any:
        return tf.cast(model(x, training=False), tf.float32)

    def predict(x: Any) -> dict[str, Any]:
        if not one_by_one:
            return {"y": answer(x)}
        each = tf.TensorSpec(model.output_shape[1:], tf.float32)
        return {"y": tf.map_fn(lambda one: answer(one[None])[0], x, fn_output_signature=each)}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", predict, [tf.TensorSpec(model.input_shape, name="x")])
    with tempfile.TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        return bytes(converter.convert())


def _samples(model: Any) -> Iterator[NDArray]:
    """Yield batches like the run's data, which a run folder lacks, as far as the model shows it."""
    from clients.backend import keras
    from clients.models.inspection import all_layers

    rng, shape = np.random.default_rng(0), (_SAMPLES, *model.input_shape[1:])
    leaves = (layer for layer in all_layers(model) if not hasattr(layer, "layers"))
    centring = [
        layer
        for layer in itertools.takewhile(lambda layer: not layer.weights, leaves)
        if isinstance(layer, keras.layers.Rescaling) and np.any(layer.offset)
    ]
    if centring:
        scale, offset = np.asarray(centring[0].scale), np.asarray(centring[0].offset)
        batches = [(rng.normal(size=shape) - offset) / np.where(scale, scale, 1)]
    else:  # Fractions and standard scores, and then tokens and pixels.
        batches = [rng.random(shape), rng.normal(size=shape)]
        batches += [rng.integers(top, size=shape).astype(float) for top in (8, 256)]
    yield from batches
    if any(type(step).__name__ == "Isnan" for step in getattr(model, "operations", ())):
        yield np.where(rng.random(shape) < 0.3, np.nan, batches[0])


def _probes(model: Any) -> Iterator[Probe]:
    """Yield Keras' answers to each batch that it takes: an embedding refuses unknown tokens."""

    def answer(x: NDArray) -> NDArray:
        return np.asarray(model(x.astype(np.float32), training=False), np.float32)

    problem, found = "its predictions are not finite", False
    for x in _samples(model):
        try:
            y, nudged = answer(x), answer(x * (1 + _ROUNDING))
        except Exception as error:
            problem = f"Keras cannot run it: {_cause(error)}"
            continue
        if np.isfinite([y, nudged]).all():
            if not np.allclose(y, answer(x), rtol=_TOLERANCE, atol=0):
                raise InputError("its predictions are random, so they cannot be compared")
            found = True
            yield Probe(x.astype(np.float32), y, np.abs(nudged - y).max(axis=0))
    if not found:
        raise InputError(problem)


def _checked(content: bytes, probes: list[Probe], tolerance: float) -> bytes:
    """Return `content` if the interpreter answers as Keras did, for a batch and for one sample."""
    from ai_edge_litert.interpreter import Interpreter

    predict = Interpreter(model_content=content).get_signature_runner()
    # A batch may have no range of its own: to an embedding, all fractions are token 0.
    usual_range = np.median([np.ptp(probe.y, axis=0) for probe in probes], axis=0)
    for probe, count in itertools.product(probes, (_SAMPLES, 1)):
        y, expected = predict(x=probe.x[:count])["y"], probe.y[:count]
        if y.shape != expected.shape:
            raise InputError(f"LiteRT's output has shape {y.shape}, and Keras' {expected.shape}")
        size = np.abs(probe.y).max(axis=0)
        spread = np.maximum(np.ptp(probe.y, axis=0), usual_range) + size / 100
        allowed = tolerance * spread + 4 * probe.noise + _ROUNDING * size.max()
        if not ((distance := np.abs(y - expected)) <= allowed).all():
            raise InputError(f"its predictions differ from Keras' by up to {distance.max():.2g}")
    return content
