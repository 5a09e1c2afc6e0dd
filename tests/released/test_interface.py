"""Programs that were written against a release keep working."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from fl_app.config import load_config
from fl_app.experiment import Experiment
from strategies import moved
from thinwire.cli.arguments import make_parser

RELEASED = json.loads((Path(__file__).parent / "stored" / "interface-d4fd53f.json").read_text())
IMPORTS = {
    "strategies.compression": (
        "CODECS Codec Compressed CompressionMod Link PayloadError parse shared_model"
    ),
    "strategies.compression.buckets": "BucketCodec",
    "strategies.compression.catalog": "CODECS",
    "strategies.compression.codec": "FloatCodec",
    "strategies.compression.situation": "Situation",
    "strategies.consensus.topologies": "TOPOLOGIES",
    "strategies.aggregation": "AGGREGATIONS",
    "strategies.errors": "InputError ThinwireError",
    "strategies.fedavg": "FedAvg",
    "strategies.parameter_server": "ParameterServer",
    "strategies.randomness": "derive_seed generator",
    "strategies.reports": "RoundMetrics",
    "strategies.roster": "Hello Roster",
    "strategies.schedules": "SCHEDULES",
    "strategies.staleness": "DISCOUNTS",
    "clients.architectures": "ARCHITECTURES",
    "clients.data": "Dataset load",
    "clients.keras_client": "KerasClient",
    "clients.model_choice": "SMALLEST_SIDE",
    "clients.optimizers": "OPTIMIZERS",
    "clients.partitions": "PARTITIONS",
    "fl_app.client_app": "app",
    "fl_app.server_app": "app",
    "simulations.analysis": "Runs load presented summarize to_target write_table",
    "simulations.cli": "main",
    "simulations.plots": (
        "NothingToShow accuracy best_for_bytes class_accuracy disagreement label_counts "
        "participation save topology"
    ),
    "simulations.sweep": "run",
}


@pytest.mark.parametrize("module", IMPORTS)
def test_import_paths(module):
    assert set(IMPORTS[module].split()) <= set(vars(import_module(module)))


@pytest.mark.parametrize(("old", "new"), moved.MODULES.items())
def test_a_moved_module_has_the_very_objects_of_its_successor(old, new):
    ours = {name: value for name, value in vars(import_module(new)).items() if callable(value)}
    assert ours
    assert all(vars(import_module(old)).get(name, value) is value for name, value in ours.items())


def test_commands_keep_their_flags():
    [commands] = make_parser()._subparsers._group_actions
    for name, flags in RELEASED["commands"].items():
        assert set(flags) <= set(commands.choices[name]._option_string_actions)


def test_settings_keep_their_keys_and_defaults():
    released = RELEASED["settings"] | {"base-dir": "/"}
    assert len(released) == 93
    assert released.items() <= load_config(released).as_run_config().items()
    resolved = Experiment(load_config({"base-dir": "/"})).resolved_config()
    assert (released | {"model": "mlp", "learning-rate": 0.05}).items() <= resolved.items()
