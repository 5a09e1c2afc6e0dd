"""From a config to its strategy, and the parts that strategies need from the app."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras
from clients.keras_client import KerasClient, ModelCache
from clients.models.building import get_weights
from clients.shards import Plan, Shard
from fl_app.config import conditions, peers
from fl_app.experiment import Experiment
from strategies.base import NamedStrategy, RunParts
from strategies.centralized import Training
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import State


class Assembly:
    """Builds the strategy that a run's config names."""

    def __init__(self, experiment: Experiment, registry: NodeRegistry, model: keras.Model) -> None:
        self.experiment, self.registry, self.model = experiment, registry, model
        self.link = experiment.link(model, registry.nodes)
        self.clock = conditions.clock(experiment.config, registry.nodes)

    @contextmanager
    def strategy(self, *, scratch: Path, deployed: bool) -> Iterator[NamedStrategy]:
        """Give the run's strategy. Until the block ends, it may keep files in `scratch`."""
        experiment, nodes = self.experiment, self.registry.nodes
        config, data = experiment.config, experiment.data
        if config.own_models:  # Refuse here what every node would.
            peers.rules(config, self.link, get_weights(self.model))
        parts = RunParts(
            config=config,
            registry=self.registry,
            scheduling={
                "fraction_train": config.fraction_train,
                "active_nodes": config.active_nodes,
                "schedule": config.parsed_schedule(),
                "seed": config.seed,
            },
            link=self.link,
            clock=self.clock,
            delayed_shards=conditions.Roles.of(config, nodes).delayed,
            network=experiment.network(nodes),
            peer_addresses=experiment.peer_addresses(),
            sample={"x": np.zeros(data.sample_shape, data.x_train.dtype), "y": data.y_test[0]},
            pooled_training=partial(PooledTraining, experiment, self.model, config.active(nodes)),
            scratch=scratch,
            deployed=deployed,
        )
        self.parts = parts
        with closing(config.strategy_class.for_run(parts)) as strategy:
            yield strategy


class PooledTraining(Training):
    """A centralized server's training: as many examples a round as `nodes` nodes would have.

    It keeps its optimizer's state, whatever `optimizer-state` says.
    """

    def __init__(
        self, experiment: Experiment, model: keras.Model, nodes: int, x: NDArray, y: NDArray
    ) -> None:
        train_config, none = experiment.train_config, np.zeros(0, np.int64)
        try:
            experiment.data.task.check_targets(y)
        except ValueError as error:
            raise FederationError(f"a node sent {error}") from None
        train_config = replace(
            train_config,
            steps=train_config.steps * nodes,
            decay_steps=train_config.decay_steps * nodes,
        )
        data = replace(experiment.data, x_train=x, y_train=y)
        plan = Plan([Shard(np.arange(len(y)), data.task.strata(y), none)], none, none, none)
        self._client = KerasClient(
            ModelCache(data, plan, model, train_config, experiment.config.seed), 0
        )

    def __call__(self, weights: Weights, server_round: int) -> tuple[Weights, int]:
        client, config = self._client, {records.SERVER_ROUND: server_round}
        trained, examples, _ = client.fit(list(weights.values()), {**config})
        return dict(zip(weights, trained, strict=True)), client.cache.train_config.work(examples)

    def snapshot(self) -> State:
        """Return the optimizer's state."""
        return {"optimizer": self._client.optimizer_state}

    def restore(self, state: State) -> None:
        """Set the optimizer's state."""
        self._client.optimizer_state = state["optimizer"]
