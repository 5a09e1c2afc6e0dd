"""The parts that a strategy needs from the app."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.client import ShardClient
from clients.shards import Plan, Shard
from fl_app.config import conditions, peers
from fl_app.experiment import Experiment
from fl_app.server.sites import Site
from strategies.base import RunParts
from strategies.centralized import Training
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import State


def parts_of(experiment: Experiment, site: Site, scratch: Path) -> RunParts:
    """Return what the run's strategy is built from. It may keep files in `scratch`."""
    config = experiment.config
    data = experiment.data
    nodes = site.registry.nodes
    link = experiment.link(nodes)
    if config.own_models:  # Refuse here what every node would.
        peers.rules(config, link, experiment.learner.initial)
    return RunParts(
        config=config,
        registry=site.registry,
        scheduling={
            "fraction_train": config.fraction_train,
            "active_nodes": config.active_nodes,
            "schedule": config.parsed_schedule(),
            "seed": config.seed,
        },
        link=link,
        clock=conditions.clock(config, nodes),
        delayed_shards=conditions.Roles.of(config, nodes).delayed,
        network=experiment.network(nodes),
        peer_addresses=experiment.peer_addresses(),
        sample={"x": np.zeros(data.sample_shape, data.x_train.dtype), "y": data.y_test[0]},
        pooled_training=partial(PooledTraining, experiment, config.active(nodes)),
        scratch=scratch,
        deployed=site.is_deployed,
    )


class PooledTraining(Training):
    """A centralized server's training: as many examples a round as `nodes` nodes would have.

    It keeps its optimizer's state, whatever `optimizer-state` says.
    """

    def __init__(self, experiment: Experiment, nodes: int, x: NDArray, y: NDArray) -> None:
        try:
            experiment.data.task.check_targets(y)
        except ValueError as error:
            raise FederationError(f"a node sent {error}") from None
        learner = experiment.learner
        usual = experiment.train_config
        learner.train_config = replace(
            usual, steps=usual.steps * nodes, decay_steps=usual.decay_steps * nodes
        )
        data = replace(experiment.data, x_train=x, y_train=y)
        none = np.zeros(0, np.int64)
        plan = Plan([Shard(np.arange(len(y)), data.task.strata(y), none)], none, none, none)
        self._client = ShardClient(learner, data, plan, 0, seed=experiment.config.seed)

    def __call__(self, weights: Weights, server_round: int) -> tuple[Weights, int]:
        start = list(weights.values())
        trained, examples, _ = self._client.fit(start, {records.SERVER_ROUND: server_round})
        work = self._client.learner.train_config.work(examples)
        return dict(zip(weights, trained, strict=True)), work

    def snapshot(self) -> State:
        """Return the optimizer's state."""
        return {"optimizer": self._client.optimizer_state}

    def restore(self, state: State) -> None:
        """Set the optimizer's state."""
        self._client.optimizer_state = state["optimizer"]
