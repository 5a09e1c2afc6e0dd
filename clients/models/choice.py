"""The setting `model`: its forms, and which built-in model fits which samples.

This needs no TensorFlow, so a model that does not fit is refused at once.
"""

from pathlib import Path

from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

PYTHON_PREFIX, OBJECT_PREFIX = "python:", "python:object."
"""How the name of a model begins that was given from Python, and that of a model object."""
SMALLEST_SIDE: dict[str, int | None] = {
    "mlp": None,
    "mlp-wide": None,
    "lenet": 1,
    "cnn-small": 10,
    "cifar-cnn": 10,
    "radar-cnn": 36,
    "resnet": 13,
}
"""For each built-in model, the smallest side of an image; None takes samples of any shape."""


def check_name(model: str) -> str:
    """Return the setting `model` in its usual spelling, or refuse it."""
    if notation.is_path(model):
        return model.strip()
    name, options = notation.parse_call(model)
    if ":" in name:
        return model.strip()
    known, name = ["auto", *SMALLEST_SIDE], name.lower()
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


def model_file(path: Path) -> Path:
    """Return the `.keras` file that a path names: the path itself, or a run folder's model."""
    file = path.expanduser() / "model.keras" if path.expanduser().is_dir() else path.expanduser()
    if not file.is_file():
        raise InputError(f"{file}: no such file")
    if file.suffix != ".keras":
        raise InputError(f'{file} is no .keras file; save the model with model.save("NAME.keras")')
    return file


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


def choose(model: str, sample_shape: tuple[int, ...]) -> str:
    """Resolve `auto`, and refuse a built-in model that the samples are too small for."""
    shape = network_shape(sample_shape)
    side = min(shape[:2]) if len(shape) == 3 else 0
    if model == "auto":
        return "radar-cnn" if side >= 60 else "cnn-small" if side >= 10 else "mlp"
    if (needed := SMALLEST_SIDE.get(model)) and side < needed:
        raise InputError(
            f"model: {model} needs images of at least {needed}×{needed}, but the samples have "
            f"shape {sample_shape}; model=auto fits any"
        )
    return model
