"""Refuses a model that DP-SGD cannot train."""

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras
from clients.models import inspection
from clients.training.loop import assign
from thinwire_link.common.errors import InputError


def check_private(model: keras.Model) -> None:
    """Raise `InputError` if samples could reach the weights other than by their own gradients."""
    if norms := inspection.batch_norms(model):
        raise InputError(
            f"privacy: the model's layer {norms[0].name} is a batch norm, which mixes the samples "
            "of a batch and keeps their statistics without noise; "
            "use LayerNormalization or GroupNormalization, or freeze it"
        )
    before = [variable.numpy() for variable in model.variables]
    x = np.random.default_rng(0).random((3, *model.input_shape[1:]), np.float32)

    def first_output(batch: NDArray) -> NDArray:
        assign(model.variables, before)  # Also the seeds, so that dropout repeats.
        return np.asarray(keras.ops.cast(model(batch, training=True), "float32")[0])

    try:
        first, again = first_output(x), first_output(x)
        beside_others = first_output(np.concatenate([x[:1], np.zeros_like(x[1:])]))
        weights = {id(weight) for weight in model.weights}
        for variable, old in zip(model.variables, before, strict=True):
            if id(variable) in weights and not np.array_equal(variable.numpy(), old, True):
                raise InputError(
                    f"privacy: the model changes its weight {variable.path} whenever it sees "
                    "samples, and no noise would protect that"
                )
    finally:
        assign(model.variables, before)
    if np.array_equal(first, again) and not np.allclose(first, beside_others, 1e-4, 1e-6):
        raise InputError(
            "privacy: the model's output for a sample depends on the others in its batch, "
            "so no sample has a gradient of its own"
        )
