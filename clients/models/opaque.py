"""Networks that Keras cannot rebuild from a file, such as a subclass without `get_config`.

Such a network is saved as its weights alone, and the user's own code builds it again. This module
works with any backend of Keras, since it also runs in the user's own process.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import keras

_COMPILED = (
    *("train_function", "test_function", "predict_function", "optimizer", "history"),
    *("_eval_epoch_iterator", "_compile_loss", "_compile_metrics", "_loss_tracker"),
)
"""The attributes that `compile` and `fit` leave on a model."""


class Opaque(keras.Model):  # type: ignore[misc]
    """Stands for a network in a `.keras` file. `arguments` are those of its function."""

    def __init__(self, network: keras.Model, arguments: Any = ()) -> None:
        super().__init__()
        self.network = network
        self._arguments: Callable[[], Any] = lambda: arguments  # Keras would track a list.

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Return the network's outputs."""
        return self.network(inputs)

    def get_config(self) -> dict[str, Any]:
        """Return what the network's function is called with."""
        return {"arguments": self._arguments()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Opaque":
        """Refuse: only `opened_by` knows the network."""
        raise ValueError("it has only the weights of a subclass; use thinwire.load(…, model=…)")


def opened_by(build: Callable[..., keras.Model]) -> dict[str, Any]:
    """Return the `custom_objects` that load a file with an `Opaque`, given its function."""

    class Opener(Opaque):
        @classmethod
        def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Opaque:
            arguments = keras.saving.deserialize_keras_object(config["arguments"])
            return Opaque(build(*arguments), arguments)

    return {Opaque.__name__: Opener}


def can_be_rebuilt(network: keras.Model, custom_objects: dict[str, Any]) -> bool:
    """Whether Keras can build the network again from its configuration and its classes."""
    try:
        config = keras.saving.serialize_keras_object(network)
        config.pop("compile_config", None)
        keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=False)
    except Exception:
        return False
    return True


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies layers attribute by attribute, where Keras would save them."""

    def reducer_override(self, thing: Any) -> Any:
        is_graph = isinstance(thing, keras.Sequential | keras.Function)
        if isinstance(thing, keras.Layer) and not is_graph:
            state = vars(thing) | dict.fromkeys(vars(thing).keys() & _COMPILED)
            state |= {"_metrics": [], "_inbound_nodes": [], "_outbound_nodes": []}
            state = {key: value for key, value in state.items() if not key.startswith("_self_")}
            return object.__new__, (type(thing),), state, None, None, _set_attributes
        for plain in (list, dict, set):
            if isinstance(thing, plain) and type(thing).__name__.startswith("Tracked"):
                return plain, (plain(thing),)
        return super().reducer_override(thing)


def _set_attributes(layer: keras.Layer, state: dict[str, Any]) -> None:
    vars(layer).update(state)


def copier(network: keras.Model) -> Callable[..., keras.Model]:
    """Return a function that makes copies of the network as it is now, in any process."""
    _Pickler(stream := io.BytesIO()).dump(network)
    data = stream.getvalue()
    return lambda *_: pickle.loads(data)
