"""What a user might write in a file of their own, and name in the config."""

import numpy as np


class Stochastic:
    """Rounds at random to a multiple of `step`, in two bytes a value."""

    def __init__(self, step=0.01):
        self.step = step

    def encode(self, arrays, seed):
        flat = np.concatenate([array.ravel() for array in arrays]) / self.step
        return (
            np.floor(flat + np.random.default_rng(seed).random(flat.size)).astype("<i2").tobytes()
        )

    def decode(self, payload, like, seed):
        flat = np.frombuffer(payload, "<i2") * self.step
        parts = np.split(flat, np.cumsum([array.size for array in like])[:-1])
        return [part.reshape(array.shape) for part, array in zip(parts, like, strict=True)]


def fixed(rounds):
    """A schedule that lists each round's shards."""
    return lambda server_round, shards, count, rng: rounds[server_round - 1]


def small(input_shape, num_classes, dropout=0.0, batch_norm=False):
    """A model that gives logits."""
    import keras

    layers = [keras.Input(input_shape), keras.layers.Flatten()]
    if batch_norm:
        # The inputs of batch norm are so small that its variances lie near 1e-4.
        layers += [keras.layers.Dense(16), keras.layers.Rescaling(0.01)]
        variance = keras.initializers.Constant(1e-4)
        layers.append(keras.layers.BatchNormalization(moving_variance_initializer=variance))
    layers += [keras.layers.Dropout(dropout), keras.layers.Dense(num_classes)]
    return keras.Sequential(layers)


def partly_frozen(input_shape, num_classes):
    import keras

    base = keras.Sequential([keras.layers.Dense(200), keras.layers.BatchNormalization()])
    base.trainable = False
    head = keras.layers.Dense(num_classes)
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), base, head])


def broken(input_shape, num_classes):
    raise RuntimeError("no such layer")


def evens(server_round, shards, count, rng):
    """A schedule as a plain function."""
    return [shard for shard in shards if shard % 2 == 0]


def halving(staleness):
    """A discount as a plain function."""
    return 0.5**staleness


def pairs(server_round, nodes, rng):
    """A topology that never connects."""
    return [(node, node + 1) for node in range(0, nodes - 1, 2)]


def bounded(input_shape, num_classes):
    """A model with a constraint, which LiteRT cannot train."""
    import keras

    dense = keras.layers.Dense(num_classes, kernel_constraint="max_norm", name="bounded")
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), dense])
