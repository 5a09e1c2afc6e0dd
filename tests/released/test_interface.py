"""Programs that follow a release's manual keep working."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from fl_app.config import load_config
from fl_app.experiment import Experiment
from thinwire.cli.arguments import make_parser

RELEASED = json.loads((Path(__file__).parent / "stored" / "interface-d4fd53f.json").read_text())
IMPORTS = {
    "thinwire_link": "CODECS Codec Compressed CompressionMod Link parse shared_model",
    "strategies": "Consensus ParameterServer QuantizedFedAvg add_consensus",
    "strategies.asynchronous.compensation": "CompensationMod",
    "fl_app.client_app": "app",
    "fl_app.server_app": "app",
    "simulations.analysis": "Runs load presented summarize to_target write_table",
    "simulations.plots": (
        "NothingToShow accuracy best_for_bytes class_accuracy disagreement label_counts "
        "participation save topology"
    ),
    "simulations.sweep": "run",
}


@pytest.mark.parametrize("module", IMPORTS)
def test_import_paths(module):
    assert set(IMPORTS[module].split()) <= set(vars(import_module(module)))


def test_commands_keep_their_flags():
    [commands] = make_parser()._subparsers._group_actions
    for name, flags in RELEASED["commands"].items():
        assert set(flags) <= set(commands.choices[name]._option_string_actions)


def test_settings_keep_their_keys_and_defaults():
    released = RELEASED["settings"] | {"base-dir": "/"}
    del released["series"]  # Only sweeps set it.
    assert len(released) == 92
    assert released.items() <= load_config(released).model_dump(by_alias=True).items()
    resolved = Experiment(load_config({"base-dir": "/"})).resolved_config()
    assert (released | {"model": "mlp", "learning-rate": 0.05}).items() <= resolved.items()
