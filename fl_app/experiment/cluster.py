"""The data of a simulation on an existing Ray cluster, whose machines need not have its files."""

import time
from collections.abc import Callable
from typing import Any

from flwr.serverapp import Grid

from fl_app.config import Config
from fl_app.experiment import DealtExperiment, Experiment
from thinwire_link.common.errors import FederationError

_NAME = "thinwire-data"
_POLL_SECONDS = 0.1


class _DataHolder:
    """An actor whose name lets the workers of this Ray job find an object."""

    def __init__(self, references: list[Any]) -> None:
        self._references = references

    def references(self) -> list[Any]:
        return self._references


def share(experiment: Experiment, grid: Grid, check_for_stop: Callable[[], None]) -> object:
    """Put the data into Ray's store, which copies it to each machine. Keep what is returned."""
    import ray

    config = experiment.config
    deadline = time.monotonic() + (config.join_timeout or config.round_timeout)
    while (
        not ray.is_initialized()
    ):  # Flower connects in another thread, once it has made its nodes.
        check_for_stop()
        if time.monotonic() > deadline:
            raise FederationError(f"ray-address: {config.ray_address} did not answer")
        time.sleep(_POLL_SECONDS)
    plan = experiment.plan(len(list(grid.get_node_ids())))
    holder: Any = ray.remote(_DataHolder)
    return holder.options(name=_NAME, num_cpus=0).remote([ray.put((experiment.data, plan))])


def fetch(config: Config) -> Experiment:
    """Return the experiment of a worker."""
    import ray

    references: Any = ray.get(ray.get_actor(_NAME).references.remote())
    return DealtExperiment(config, *ray.get(references[0]))
