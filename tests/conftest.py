import os
import shutil

import numpy as np
import pytest
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity
from hypothesis import settings

from simulations.engines.environment import QUIET
from tests.commands import Command
from tests.support import ROOT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_and_quiet(tmp_path_factory):
    """Keep Flower and Ray from calling out, and the tests out of the user's home."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        QUIET,
        HOME=str(home),
        FLWR_HOME=str(home / ".flwr"),
        THINWIRE_CACHE=str(home / "cache"),
    )
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID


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
