"""The fixtures of all tests, and of the examples in docstrings."""

import gc
import logging
import os
import shutil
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
from tests.commands import Command
from tests.linear import LINEAR
from tests.support import ROOT
from thinwire_link.common.flower_internals import act_as_server

gc.disable()  # Until all tests are collected: it would take a fifth of the time of the imports.
clients.configure_tensorflow()
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the files of real Flower runs and federations, which `make test` runs by themselves."""
    for item in items:
        if item.path.name.startswith(("test_real_", "test_engines")):
            item.add_marker(pytest.mark.real)
    threadpool_limits(1)  # The test processes fill the cores, and further threads would only spin.
    if backend := sys.modules.get("clients.backend"):
        backend.limit_threads(1)
    gc.freeze()  # Or each full collection walks all that TensorFlow and pytest have made.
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
    shutil.copy(ROOT / "tests" / "own.py", tmp_path)
    (tmp_path / "strategies.py").write_text("raise SystemExit('a file of the user was imported')")
    started = []

    def start(*arguments, **options):
        started.append(Command(tmp_path, *arguments, **options))
        return started[-1]

    yield start
    for command in started:
        if command.process.poll() is None:
            command.process.kill()
