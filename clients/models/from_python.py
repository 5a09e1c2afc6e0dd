"""A model that a user hands over as a Python object, on its way to the processes that train it."""

import hashlib
import inspect
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from clients.models.choice import OBJECT_PREFIX, PYTHON_PREFIX
from clients.models.saved import compiled_loss
from thinwire_link.common.errors import InputError, describe, one_line

_FILE = "model.pickle"


@dataclass(frozen=True)
class PythonModel:
    """A function that builds a model, or a `saved` Keras model with its `custom_objects`.

    Code from a notebook cell has no file to be imported from. So it is pickled into the launcher's
    temporary folder, for that launcher's own processes, and never into a run folder.
    """

    name: str
    function: Callable[..., Any] | None = None
    saved: bytes = b""
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    loss: Any = None
    """What the `saved` model was compiled with."""
    trusted: bool = True
    """Whether `saved` comes from the user's own object, so that it may hold a `Lambda` layer."""

    @classmethod
    def of(cls, given: Any) -> "PythonModel":
        """Take a Keras model, or a function of `(input_shape, num_classes)` that returns one."""
        keras = sys.modules.get("keras")
        if keras and isinstance(given, keras.Model):
            model = cls._of_object(given)
        elif callable(given) and not hasattr(given, "state_dict"):
            label = re.sub(r"\W", "", getattr(given, "__name__", "function"))
            model = cls(PYTHON_PREFIX + label, given)
        else:
            raise InputError(
                "model: should be a name, a path, a keras.Model or a function that returns one, "
                f"not a {type(given).__name__}"
            )
        try:
            cloudpickle.dumps(model)
        except Exception as error:
            raise InputError(
                f"model: it uses something that cannot reach another process: {describe(error)}"
            ) from error
        return model

    @classmethod
    def _of_object(cls, given: Any) -> "PythonModel":
        from clients.models import opaque

        weights = hashlib.sha256(repr([type(layer).__name__ for layer in _layers(given)]).encode())
        for array in given.get_weights():
            weights.update(repr(array.shape).encode() + array.tobytes())
        name = OBJECT_PREFIX + weights.hexdigest()[:8]
        whole = given
        objects = custom_objects_of(given)
        try:
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                if not opaque.can_be_rebuilt(given, objects):
                    whole = opaque.Opaque(given)
                    whole.built = given.built
                    objects = opaque.opened_by(opaque.copier(given))
                whole.save(path := Path(folder, "model.keras"))
                model = cls(name, None, path.read_bytes(), objects, given.loss)
                model.load()
        except Exception as error:
            raise InputError(
                f"model: Keras cannot save and load it ({one_line(describe(error), 200)}); "
                "pass a function of (input_shape, num_classes) that builds it"
            ) from error
        return model

    @classmethod
    def needed_by(
        cls, name: str, given: Mapping[str, "PythonModel"], first: Path | None, remote: bool = False
    ) -> "PythonModel | None":
        """Return the model that the setting `name` stands for, or say what to pass again.

        `first` is the file in which a resumed run has the model object that it started from.
        """
        if not name.startswith(PYTHON_PREFIX):
            return None
        if remote:
            raise InputError(
                "model: it would not reach other machines; save it as FILE.keras, "
                "or name a function as module:function"
            )
        if name in given:
            return given[name]
        advice = "pass it again, as in thinwire.resume(folder, model=...)"
        if first is None:
            raise InputError(f"model: {name} was given from Python; {advice}")
        try:
            model = cls(name, None, first.read_bytes(), loss=compiled_loss(first), trusted=False)
            model.load()
        except Exception as error:
            raise InputError(f"model: it has code of your own; {advice}") from error
        return model

    def with_weights_of(self, file: Path) -> "PythonModel":
        """Return this model object with the weights in a `.keras` file, if they fit it."""
        try:
            (whole := self._whole()).load_weights(file)
        except Exception:
            return self
        return PythonModel.of(self._network(whole))

    def write(self, folder: Path) -> None:
        """Leave the model where `read` finds it."""
        (folder / _FILE).write_bytes(cloudpickle.dumps(self))

    @staticmethod
    def read(folder: str) -> "PythonModel":
        """Return the model in a launcher's folder."""
        if not (folder and Path(folder, _FILE).exists()):
            raise InputError("it was given from Python, so only thinwire.resume can go on with it")
        model: PythonModel = cloudpickle.loads(Path(folder, _FILE).read_bytes())
        return model

    def build(self, input_shape: Any, num_classes: int) -> Any:
        """Return a new Keras model."""
        return self.function(input_shape, num_classes) if self.function else self.load()

    def load(self) -> Any:
        """Return a copy of the saved model."""
        return self._network(self._whole())

    def _whole(self) -> Any:
        import keras  # With any backend: this may be the user's own process.

        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.keras")).write_bytes(self.saved)
            options = {"compile": False, "safe_mode": not self.trusted}
            return keras.saving.load_model(path, dict(self.custom_objects), **options)

    def _network(self, whole: Any) -> Any:
        from clients.models.opaque import Opaque

        network = whole.network if isinstance(whole, Opaque) else whole
        network.loss = self.loss
        return network


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in getattr(layer, "layers", ()):
        yield from _layers(inner)


def custom_objects_of(model: Any = None) -> dict[str, Any]:
    """Return the user's own layers, activations and the like, under the names that Keras saves.

    They are looked for in `model`, or without one in the user's script or notebook.
    """
    import keras

    if model is None:
        parts = list(vars(sys.modules["__main__"]).values())
    else:
        attributes = [part for layer in _layers(model) for part in (layer, *vars(layer).values())]
        parts = [p if inspect.isfunction(p) else type(p) for p in attributes if callable(p)]
    own = [
        part
        for part in parts
        if (inspect.isfunction(part) or (inspect.isclass(part) and hasattr(part, "get_config")))
        and part.__module__.partition(".")[0] not in ("keras", "tensorflow")
    ]
    return {keras.saving.get_registered_name(part): part for part in own}
