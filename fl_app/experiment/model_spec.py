"""From a run's settings to what its Keras model is built from. This imports TensorFlow."""

from dataclasses import replace
from functools import partial

from clients.data import Dataset
from clients.data.scaling import Scaling
from clients.models import choice, saved
from clients.models.building import ModelSpec, better_fitting
from clients.models.configuration import Configuration
from clients.models.from_python import PythonModel
from fl_app.config import Config
from fl_app.federation.parcel import Parcel
from thinwire_link.common import notation


def model_spec(
    config: Config, name: str, dataset: Dataset, scaling: Scaling, received: Parcel
) -> ModelSpec:
    """Return the spec of the model `name`. `received` is what a server has sent of it."""
    spec = ModelSpec(
        name=name,
        sample_shape=dataset.sample_shape,
        task=dataset.task,
        scaling=scaling,
        seed=config.seed,
        scales_itself=config.input_scaling == "auto",
        is_table=dataset.columns is not None,
        input_shapes=dataset.input_shapes,
        loss=config.loss,
        detected=dataset.detected,
    )
    if received.network:
        sent = Configuration(received.network, received.weights)
        spec = replace(spec, load=sent.load)
    elif name.startswith(choice.PYTHON_PREFIX):
        spec = replace(spec, load=PythonModel.read(config.launcher_dir).build)
    elif notation.is_path(name):
        with_loss = config.loss == "auto" and "loss" in dataset.detected
        load = partial(saved.load, config.path(name), config.is_remote, with_loss=with_loss)
        spec = replace(spec, load=lambda *_: load())
    if not choice.is_saved(name):
        return spec
    # A saved model takes and gives raw values. A model object may be new, and need scaling.
    unscaled = scaling.unscaled() if spec.scales_itself else scaling
    raw = replace(spec, scaling=unscaled, raw_targets=True)
    if notation.is_path(name) or not (spec.is_table or dataset.task.lower_is_better):
        return raw
    scaled = spec if spec.is_table else replace(raw, raw_targets=False)
    return better_fitting([raw, scaled], *dataset.measurable)
