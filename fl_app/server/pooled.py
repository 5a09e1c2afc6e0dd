"""The server's training in a centralized run."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras
from clients.keras_client import KerasClient, ModelCache
from clients.shards import Plan, Shard
from fl_app.experiment import Experiment
from strategies.centralized import Training
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import State


class PooledTraining(Training):
    """A round has as many examples as `nodes` nodes would train on together.

    One trainer has no reason to forget its optimizer's state, whatever nodes would do.
    """

    def __init__(
        self, experiment: Experiment, model: keras.Model, nodes: int, x: NDArray, y: NDArray
    ) -> None:
        train_config, none = experiment.train_config, np.zeros(0, np.int64)
        if not 0 <= y.min() <= y.max() < experiment.data.num_classes:
            raise FederationError("a node sent labels that the data set does not have")
        train_config = replace(
            train_config,
            steps=train_config.steps * nodes,
            decay_steps=train_config.decay_steps * nodes,
        )
        data = replace(experiment.data, x_train=x, y_train=y)
        plan = Plan([Shard(np.arange(len(y)), y, none)], none, none, none)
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
        """Put it back."""
        self._client.optimizer_state = state["optimizer"]
