"""Refuses a model that DP-SGD cannot train."""

from clients.backend import keras, tf
from clients.models import inspection
from thinwire_link.common.errors import InputError


def check_private(model: keras.Model) -> None:
    """Raise `InputError` if the model could keep anything of one sample for the next.

    Tracing it finds each assignment to a variable, whatever values would lead there.
    """
    if norms := inspection.batch_norms(model):
        raise InputError(
            f"privacy: the model's layer {norms[0].name} is a batch norm, which mixes the samples "
            "of a batch and keeps their statistics without noise; "
            "use LayerNormalization or GroupNormalization, or freeze it"
        )
    assigned: set[int] = set()

    def trace(x: tf.Tensor) -> None:
        with keras.StatelessScope() as scope:
            model(x, training=True)
        assigned.update(scope.state_mapping)

    tf.function(trace).get_concrete_function(tf.TensorSpec((1, *model.input_shape[1:])))
    weights = {id(weight): f"weight {weight.path}" for weight in model.weights}
    seeds = {id(variable) for variable in model.variables} - set(weights)
    for key in assigned - seeds:
        raise InputError(
            f"privacy: the model changes its {weights.get(key, 'state')} whenever it sees samples, "
            "and no noise would protect that"
        )
