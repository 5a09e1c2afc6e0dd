"""A `.keras` file as a run's first model, and its way to other machines."""

import base64
import json
import tempfile
import zipfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError

_MODULE = "thinwire_first_model"
"""Flower's bundle takes only text files, so the model travels as base64 in a module."""
MOST_BUNDLED_BYTES = 8_000_000
"""Flower's bundle has at most 10 MB."""


def model_file(path: Path) -> Path:
    """Return the `.keras` file that a path names: the path itself, or a run folder's model."""
    file = path.expanduser() / "model.keras" if path.expanduser().is_dir() else path.expanduser()
    if not file.is_file():
        raise InputError(f"model: {file}: no such file")
    if file.suffix != ".keras":
        raise InputError(f'model: {file} is no .keras file; use model.save("NAME.keras")')
    return file


def check(path: Path, *, remote: bool) -> None:
    """Refuse a file that is no saved model, or that is too large to reach other machines."""
    if remote and find_spec(_MODULE):
        return
    if not zipfile.is_zipfile(file := model_file(path)):
        raise InputError(f"model: {file} is not a whole .keras file")
    if remote and file.stat().st_size > MOST_BUNDLED_BYTES:
        raise InputError(
            f"model: {file} has over {MOST_BUNDLED_BYTES // 10**6} MB, and cannot be sent with "
            "the app; copy it to each machine, and name a function that loads it there"
        )


def add_to_bundle(path: Path, app: Path) -> None:
    """Put a saved model into the app that Flower sends to each machine."""
    text = base64.b64encode(model_file(path).read_bytes()).decode()
    (app / f"{_MODULE}.py").write_text(f'DATA = "{text}"\n')


def compiled_loss(file: Path) -> Any:
    """Return the loss that a saved model was compiled with, or None."""
    import keras  # With any backend: this may be the user's own process.

    with zipfile.ZipFile(file) as archive:
        config = json.loads(archive.read("config.json")).get("compile_config") or {}
    try:
        return keras.saving.deserialize_keras_object(config.get("loss"), safe_mode=True)
    except (TypeError, ValueError):
        raise InputError("it was compiled with a loss of your own; name that in loss") from None


def load(path: Path, remote: bool, *, with_loss: bool = False) -> Any:
    """Load a saved model in Keras' safe mode: from the app's bundle if it came with that."""
    from clients.backend import keras

    with tempfile.TemporaryDirectory() as folder:
        if remote and find_spec(_MODULE):
            (path := Path(folder, "model.keras")).write_bytes(
                base64.b64decode(import_module(_MODULE).DATA)
            )
        model = keras.saving.load_model(model_file(path), compile=False, safe_mode=True)
        model.loss = compiled_loss(model_file(path)) if with_loss else None
        return model


def as_function(model: Any) -> Callable[[NDArray], NDArray]:
    """Return a saved model's function from a batch to its outputs. Several inputs come joined."""
    network = model.layers[-1] if len(model.inputs) > 1 else model
    return lambda x: np.asarray(network.predict_on_batch(x))
