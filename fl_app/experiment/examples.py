"""An example: the samples that describe and test a model of devices' own data."""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from clients import data
from clients.data import Dataset, cache
from clients.data.dataset import prepare
from clients.data.scaling import full_scale
from clients.data.sources import locate
from clients.data.windows import values_of
from clients.shards.local_data import LocalData
from fl_app.config import Config
from fl_app.experiment import Experiment
from fl_app.federation.trail import EXAMPLE_SETTINGS, Trail


def experiment_of_example(config: Config, description: str = "") -> Experiment:
    """Read `dataset` as an example, which is public, and if need be as an earlier one was read.

    No device trains on it, so all samples of a file without a test part are for testing.
    """
    config = config.model_copy(update={"privacy": "none", "peer_links": "auto"})
    options = config.data_options(description)
    found = data.load(config.data_source, options)
    if not config.validates and "test-fraction" not in config.given():
        source = locate(cache.file_of(config.data_source), options)[0]()
        if source.x_test is None:
            found = prepare(replace(source, x_test=source.x_train, y_test=source.y_train), options)
    # An example need not be like the devices' data, so it chooses no model.
    return Experiment(config, replace(found, validated=False))


def with_fixed_scale(experiment: Experiment) -> Dataset:
    """Return an experiment's data with the scale that all machines of a federation then use."""
    scaled = replace(experiment.data, scaling=experiment.scaling)
    return replace(scaled, full_scale=full_scale(values_of(scaled.measurable[0])))


def store(experiment: Experiment, settings: dict[str, Any], trail: Trail) -> str:
    """Keep an example and the settings that it was read with, and return the setting `example`."""
    example = with_fixed_scale(experiment)
    content = json.dumps([example.description(), settings], sort_keys=True)
    name = hashlib.sha256(content.encode()).hexdigest()[:12]
    folder = trail.example_folder(name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        part = LocalData.cut(
            example, experiment.plan(1), None, validation=True, whole_test_set=True
        )
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as parent:
            draft = Path(parent, name)
            draft.mkdir()
            part.write(draft)
            (draft / EXAMPLE_SETTINGS).write_text(json.dumps(settings, indent=2), "utf-8")
            draft.replace(folder)
    return name
