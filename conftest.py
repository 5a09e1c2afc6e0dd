"""The fixtures of all tests, and of the examples in docstrings."""

import gc
import logging
import os
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import clients
from clients.models.choice import SMALLEST_SIDE
from fl_app.experiment import Experiment
from simulations.engines.environment import QUIET
from tests.commands import commands_in
from tests.linear import LINEAR
from thinwire_link.common.flower_internals import act_as_server

gc.disable()  # Until all tests are collected: it would take a fifth of the time of the imports.
clients.configure_tensorflow()
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
_START_PROCESSES = ("test_real_", "test_api.py", "test_sweep.py", "training.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Put the tests into groups, each of which goes to one of xdist's workers as a whole.

    A group is a file. Those that start runs in processes are one group, and share a fork server.
    """
    for item in items:
        group = "processes" if item.path.name.startswith(_START_PROCESSES) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: not item.path.name.startswith(_START_PROCESSES))  # Longest first.
    threadpool_limits(1)  # The test processes fill the cores, and further threads would only spin.
    if "keras" in sys.modules:
        import tests.reuse  # noqa: F401
    gc.freeze()  # Or each full collection walks all that TensorFlow and pytest have made.
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_and_quiet(tmp_path_factory):
    """Keep Flower and Ray from calling out, and the tests out of the user's home."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # The compiled codecs stay where they are, or each process would compile them anew.
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.update(
        QUIET,
        HOME=str(home),
        FLWR_HOME=str(home / ".flwr"),
        THINWIRE_CACHE=str(home / "cache"),
    )
    act_as_server(run_id=1)


@pytest.fixture(scope="session", autouse=True)
def reused_models():
    """Build and trace each built-in model, and each of the tests' own, only once.

    Return the function that builds a learner anew.
    """
    build = Experiment.learner.func

    def learner(experiment):
        name = experiment.model_name
        if name.startswith(LINEAR) or not (name in SMALLEST_SIDE or name.startswith("tests.")):
            return build(experiment)
        from tests.reuse import ReusingLearner

        with mock.patch("clients.keras_learner.KerasLearner", ReusingLearner):
            return build(experiment)

    Experiment.learner.func = learner
    return build


@pytest.fixture
def fresh_models(reused_models, monkeypatch):
    """Have the server and the nodes of each run build their own models, as real processes do."""
    monkeypatch.setattr(Experiment.learner, "func", reused_models)


@pytest.fixture(autouse=True)
def _examples_write_to_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(autouse=True)
def _logger_is_restored(monkeypatch):
    """Undo what a command that runs in the tests' process does to the logger `thinwire`."""
    logger = logging.getLogger("thinwire")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def thinwire(tmp_path):
    with commands_in(tmp_path) as start:
        yield start
