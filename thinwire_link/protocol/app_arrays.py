"""Converts between the arrays of a user's app and those of a link, which are finite and typed.

An array that holds NaN or infinity from the start, such as an attention mask, is on the link as
integers of the same bits. So it is not judged, and travels only if it changes. `dtypes` has the
app's dtype for each such array.
"""

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.records import Weights


def not_finite(model: Weights) -> dict[str, str]:
    """Return the `dtypes` for a first model."""
    floats = {name: array for name, array in model.items() if array.dtype.kind == "f"}
    return {name: a.dtype.name for name, a in floats.items() if not np.isfinite(a).all()}


def for_link(model: Weights, dtypes: dict[str, str], like: Weights | None = None) -> Weights:
    """Return an app's arrays for the link, cast to the dtypes of those in `like`."""

    def converted(name: str, array: NDArray) -> NDArray:
        if array.dtype.kind not in "biuf":
            return array
        if name in dtypes:
            return records.cast(array, dtypes[name]).view(f"u{np.dtype(dtypes[name]).itemsize}")
        if not like or name not in like:
            return array
        if like[name].dtype.kind != "f":
            records.check_finite(name, array)
        return records.cast(array, like[name].dtype)

    return {name: converted(name, array) for name, array in model.items()}


def for_app(model: Weights, dtypes: dict[str, str]) -> ArrayRecord:
    """Return a link's arrays for the app."""
    return records.to_record(model | {name: model[name].view(dtypes[name]) for name in dtypes})


def without_rounding_noise(model: Weights, base: Weights, dtypes: dict[str, str]) -> Weights:
    """Return `model` with those arrays of `base` from which it differs only by rounding.

    A strategy's mean of equal values differs so, and that difference should never be sent.
    """

    def is_close(name: str) -> bool:
        new, old = (m[name].view(dtypes.get(name, m[name].dtype)).ravel() for m in (model, base))
        if new.dtype.kind != "f":
            return False
        tolerance = 8 * float(np.finfo(np.promote_types(new.dtype, np.float32)).eps)
        sample_then_all = (np.s_[::97], np.s_[:])
        return all(np.allclose(new[at], old[at], tolerance, 0, True) for at in sample_then_all)

    return {name: base[name] if is_close(name) else array for name, array in model.items()}
