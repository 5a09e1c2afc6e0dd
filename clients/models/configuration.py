"""A user's network as data: its Keras configuration, and the weights that do not follow from it.

Only Keras' own layers can be written so. Loading one imports nothing, and reads no file.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from clients.backend import keras
from clients.models.opaque import Opaque
from thinwire_link.common.errors import InputError

_FORBIDDEN = (
    *("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("IntegerLookup", "StringLookup", "TextVectorization"),
)
"""These layers call functions, or read files, that their configuration names."""
_VALUES = ("__keras_tensor__", "__tensor__", "__numpy__", "__tuple__", "__slice__", "__ellipsis__")
_OF_CLASSES = (
    *("keras.layers", "keras.initializers", "keras.regularizers", "keras.constraints"),
    *("keras.losses", "keras.src.ops.numpy", "keras.src.ops.nn", "keras.src.ops.math"),
    "keras.src.ops.linalg",
)
_OF_FUNCTIONS = ("builtins", "keras.activations", "keras.losses", "keras.metrics", "keras.ops")
_FUNCTIONS = [
    name
    for name in (*dir(keras.activations), *dir(keras.losses))
    if name[0].islower() and name not in ("get", "serialize", "deserialize")
]
_OTHER_CLASSES = {
    *(("keras", name) for name in ("Sequential", "DTypePolicy")),
    ("keras.src.models.functional", "Functional"),
    *(("keras.src.ops.core", name) for name in ("Cast", "Slice", "StopGradient", "Unstack")),
}


@dataclass(frozen=True)
class Configuration:
    """A network as JSON `text`, with the bytes of those `weights` that its seeds do not give."""

    text: bytes
    weights: bytes = b""

    @classmethod
    def of(cls, network: keras.Model) -> "Configuration":
        """Describe a network, or raise `InputError` with the part of it that is code."""
        if isinstance(network, Opaque):
            raise InputError("Keras cannot build it from a configuration")
        _pin_seeds(network)
        config = keras.saving.serialize_keras_object(network)
        loss = keras.saving.serialize_keras_object(keras.tree.flatten(network.loss)[0])
        described = {"network": config, "loss": loss, "weights": []}
        copy = cls(json.dumps(described).encode()).load()
        if _outline(copy) != _outline(network):
            raise InputError("Keras builds another model from its configuration")
        arrays = network.get_weights()
        pairs = enumerate(zip(arrays, copy.get_weights(), strict=True))
        places = [place for place, (ours, built) in pairs if ours.tobytes() != built.tobytes()]
        text = json.dumps(described | {"weights": places}, separators=(",", ":"))
        return cls(text.encode(), b"".join(arrays[place].tobytes() for place in places))

    def load(self, *_: object) -> keras.Model:
        """Build the network, in Keras' safe mode. The configuration may be another machine's."""
        described = json.loads(self.text)
        for part in _code_in(described):
            raise InputError(f"its {part} is code")
        network = keras.saving.deserialize_keras_object(described["network"], safe_mode=True)
        network.loss = keras.saving.deserialize_keras_object(described["loss"], safe_mode=True)
        start = 0
        for place in described["weights"] if self.weights else ():
            weight = network.weights[place]
            values = np.frombuffer(self.weights, weight.dtype, np.prod(weight.shape, 0, int), start)
            weight.assign(values.reshape(weight.shape))
            start += values.nbytes
        for layer in network._flatten_layers():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with a copy of its weights.
        return network


def _pin_seeds(network: keras.Model) -> None:
    """Have each initializer write the seed that it drew, so that its weights need not be sent."""
    for layer in network._flatten_layers():
        for value in vars(layer).values():
            if isinstance(value, keras.Initializer) and hasattr(value, "_init_seed"):
                value._init_seed = value.seed


def _outline(network: keras.Model) -> list[Any]:
    trainable = {id(weight) for weight in network.trainable_weights}
    return [(w.shape, w.dtype, id(w) in trainable) for w in network.weights]


def _code_in(value: Any) -> Iterator[str]:
    """Yield the name of each object in a configuration that is not one of Keras' plain ones."""
    if isinstance(value, dict) and "class_name" in value and not _is_plain(value):
        is_function = value["class_name"] == "function"
        yield str(value.get("config") if is_function else value["class_name"])[:60]
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _code_in(inner)


def _is_plain(config: dict[str, Any]) -> bool:
    module = config.get("module")
    name = config["class_name"]
    if name == "function":
        return module in _OF_FUNCTIONS and config.get("config") in _FUNCTIONS
    if name in _VALUES or (module, name) in _OTHER_CLASSES:
        return True
    return module in _OF_CLASSES and name[:1].isupper() and name not in _FORBIDDEN
