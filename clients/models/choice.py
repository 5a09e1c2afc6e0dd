"""The setting `model`: its forms, and which built-in model fits which samples.

This needs no TensorFlow, so a model that does not fit is refused at once.
"""

import math
from typing import TYPE_CHECKING

from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data import Dataset

PYTHON_PREFIX, OBJECT_PREFIX = "python:", "python:object."
"""How the name of a model begins that was given from Python, and that of a model object."""
LATEST = "latest"
"""On devices: the newest version of the model."""
SMALLEST_SIDE: dict[str, int | None] = {
    "mlp": None,
    "mlp-wide": None,
    "lenet": 1,
    "cnn-small": 10,
    "cifar-cnn": 10,
    "radar-cnn": 36,
    "resnet": 13,
    "table-mlp": None,
    "sequence-cnn": None,
    "forecaster": None,
    "autoencoder": None,
}
"""For each built-in model, the smallest side of an image; None takes samples of any shape."""
FOR_IMAGES = [name for name, side in SMALLEST_SIDE.items() if side]
FOR_SEQUENCES = ["sequence-cnn"]
_WALK_FOR_CLASSES = 0.18
_WALK_FOR_NUMBERS = 0.08
_HIGHEST_PRIVATE_RATE = 1.0


def check_name(model: str) -> str:
    """Return the setting `model` in its usual spelling, or refuse it."""
    if notation.is_path(model):
        return model.strip()
    name, options = notation.parse_call(model)
    if ":" in name:
        return model.strip()
    known, name = ["auto", LATEST, *SMALLEST_SIDE], name.lower()
    if name not in known:
        raise InputError(f"unknown model {name!r}{notation.suggestion(name, known)}")
    if options:
        raise InputError(f"{name} takes no options")
    return name


def is_saved(model: str) -> bool:
    """Whether the setting names a finished Keras model, and not a function that builds one.

    Such a model brings its own weights, and takes the samples as they are.

    >>> [is_saved(m) for m in ("best.keras", "runs/first", "python:object.5e", "mine:tiny", "mlp")]
    [True, True, True, False, False]
    """
    return notation.is_path(model) or model.startswith(OBJECT_PREFIX)


def channels_first(shape: tuple[int, ...]) -> bool:
    """Whether samples of this shape are images stored as (channels, height, width)."""
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 4


def network_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which a network gets a sample: for images, (height, width, channels).

    >>> network_shape((11, 61)), network_shape((3, 32, 32)), network_shape((64,))
    ((11, 61, 1), (32, 32, 3), (64,))
    """
    if channels_first(shape):
        return (*shape[1:], shape[0])
    return (*shape, 1) if len(shape) == 2 else shape


def automatic(data: "Dataset") -> str:
    """Return the built-in model that `auto` stands for."""
    shape = data.sample_shape
    if data.task.default_model:
        return data.task.default_model
    if data.input_shapes:
        return "table-mlp"
    if data.columns is not None:
        return "sequence-cnn" if len(shape) == 2 else "table-mlp"
    # An array is a sequence if it is too narrow for an image, or its channels have their own units.
    narrow = len(shape) == 2 and shape[1] < 10 and shape[0] >= max(2 * shape[1], 10)
    if "channels" in data.detected and (narrow or (len(shape) == 2 and data.scaling.limit)):
        return "sequence-cnn"
    if (chosen := choose("auto", shape)) == "mlp" and not data.task.has_classes:
        return "table-mlp"
    return chosen


def optimizer_for(model: str, data: "Dataset") -> tuple[str, float | None]:
    """Return the optimizer that `auto` stands for, and its rate unless that is its usual one."""
    if data.task.default_model == "forecaster":
        return ("adamw(weight_decay=0.5)", 0.002) if model == "forecaster" else ("adam", None)
    if model in FOR_SEQUENCES or data.task.default_model:
        return "adam", None
    if data.columns is not None or data.task.lower_is_better:
        return "adam", 0.003
    return "sgd", None


def private_rate(data: "Dataset", noise: float, steps: float, progress: float) -> float:
    """Return SGD's learning rate for gradients that are clipped to a norm of 1.

    The noise of all steps adds up to a random walk of each weight. The rate holds its length where
    it does little harm, as long as a single step is not too long. It falls linearly to 0, so that
    little of the last steps' noise stays uncorrected.

    Args:
        noise: The deviation of the noise in one step's gradient, in the mean over the nodes.
        steps: The steps of the whole run.
        progress: The share of them that has been taken.
    """
    walk = _WALK_FOR_NUMBERS if data.task.lower_is_better else _WALK_FOR_CLASSES
    return min(walk / (noise * math.sqrt(steps)), _HIGHEST_PRIVATE_RATE) * (1 - progress)


def choose(model: str, sample_shape: tuple[int, ...]) -> str:
    """Resolve `auto` by the shape alone, and refuse a built-in model that does not fit it."""
    shape = network_shape(sample_shape)
    side = min(shape[:2]) if len(shape) == 3 else 0
    if model == "auto":
        return "radar-cnn" if side >= 60 else "cnn-small" if side >= 10 else "mlp"
    if model in FOR_SEQUENCES and len(sample_shape) != 2:
        raise InputError(
            f"model: {model} needs samples of (steps, channels), but they have shape "
            f"{sample_shape}; for a table, set a window above 1"
        )
    if (needed := SMALLEST_SIDE.get(model)) and side < needed:
        raise InputError(
            f"model: {model} needs images of at least {needed}×{needed}, but the samples have "
            f"shape {sample_shape}; model=auto fits any"
        )
    return model
