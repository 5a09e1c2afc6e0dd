"""Which model fits which samples. This needs no TensorFlow, so a misfit is refused at once."""

from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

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
    name, options = notation.parse_call(model)
    if ":" in name:
        return model.strip()
    known, name = ["auto", *SMALLEST_SIDE], name.lower()
    if name not in known:
        raise InputError(f"unknown model {name!r}{notation.suggestion(name, known)}")
    if options:
        raise InputError(f"{name} takes no options")
    return name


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
