"""From a config to its strategy, with the link around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clients.backend import keras
from clients.models.building import get_weights
from fl_app.config import Config, conditions, peers
from fl_app.experiment import Experiment
from fl_app.server.pooled import PooledTraining
from strategies import aggregation
from strategies.asynchronous import staleness
from strategies.asynchronous.arrivals import RealOrder, VirtualOrder
from strategies.asynchronous.dispatch import Dispatcher
from strategies.asynchronous.fedbuff import FedBuff
from strategies.asynchronous.server import AsynchronousServer
from strategies.base import RunHooks, ScheduledStrategy
from strategies.centralized import Centralized
from strategies.consensus.direct.server import DirectConsensus
from strategies.consensus.strategy import Consensus
from strategies.fedavg import FedAvg
from strategies.parameter_server import Delay, ParameterServer
from strategies.registry import NodeRegistry
from thinwire_link import Compressed
from thinwire_link.server.mirrors import Mirrors


def fedbuff(config: Config) -> FedBuff:
    """Return how an asynchronous server makes its steps."""
    cap = config.max_staleness
    return FedBuff(
        size=config.buffer_size,
        step=None if config.server_step == "auto" else config.server_step,
        discount=staleness.parse(config.staleness_discount),
        max_staleness=None if cap == "auto" else float("inf") if cap == "none" else cap,
        aggregation=aggregation.parse(config.aggregation),
        balance=config.balance_speeds,
    )


class _Synchronous(Compressed, RunHooks):
    pass


class Assembly:
    """The parts that the strategies of one run are built from."""

    def __init__(self, experiment: Experiment, registry: NodeRegistry, model: keras.Model) -> None:
        self.experiment, self.registry, self.model = experiment, registry, model
        self.config = config = experiment.config
        self.link = experiment.link(model, registry.nodes)
        self.clock = conditions.clock(config, registry.nodes)
        self.scheduling: dict[str, Any] = {
            "fraction_train": config.fraction_train,
            "active_nodes": config.active_nodes,
            "schedule": config.parsed_schedule(),
            "seed": config.seed,
        }

    @contextmanager
    def strategy(
        self, *, scratch: Path, deployed: bool
    ) -> Iterator[ScheduledStrategy | _Synchronous]:
        """Give the run's strategy. Until the block ends, it may keep files in `scratch`."""
        config = self.config
        if config.own_models:
            yield self._consensus()
        elif config.strategy == "centralized":
            yield self._centralized()
        elif config.asynchronous:
            mirrors = Mirrors(self.link, max_bytes=1e6 * config.mirror_megabytes, folder=scratch)
            try:
                yield self._asynchronous(mirrors, deployed)
            finally:
                mirrors.store.close()
        else:
            yield _Synchronous(self._in_rounds(), self.link, timeout=config.round_timeout)

    def _in_rounds(self) -> FedAvg:
        config, registry = self.config, self.registry
        rule = aggregation.parse(config.aggregation)
        options: dict[str, Any] = self.scheduling | {"aggregation": rule, "quorum": config.quorum}
        if config.strategy == "fedavg" and not config.delayed_nodes:
            return FedAvg(registry, **options)
        return ParameterServer(
            registry,
            step=1.0 if config.server_step == "auto" else config.server_step,
            hand_over=config.hand_over,
            delay=Delay(conditions.Roles.of(config, registry.nodes).delayed, config.delay_rounds),
            statistics=self.link.exact,
            **options,
        )

    def _asynchronous(self, mirrors: Mirrors, deployed: bool) -> AsynchronousServer:
        config, compensation = self.config, self.config.delay_compensation
        real = deployed if config.arrival_order == "auto" else config.arrival_order == "real"
        dispatcher = Dispatcher(
            self.registry,
            self.clock,
            mirrors=mirrors,
            arrivals=(RealOrder if real else VirtualOrder)(config.round_timeout),
            delay_compensation=None if compensation == "off" else compensation,
        )
        options = self.scheduling | {"hand_over": config.hand_over}
        return AsynchronousServer(self.registry, dispatcher, fedbuff(config), **options)

    def _consensus(self) -> Consensus | DirectConsensus:
        config, linked = self.config, self.config.strategy == "consensus"
        peers.rules(config, self.link, get_weights(self.model))  # Refuse here what nodes would.
        network = peers.network(config, self.registry.nodes)
        if addresses := self.experiment.peer_addresses():
            return DirectConsensus(
                self.registry,
                network,
                self.clock,
                addresses=addresses,
                rounds=config.num_server_rounds,
                timeout=config.round_timeout,
                **self.scheduling,
            )
        return Consensus(
            self.registry,
            network,
            self.clock,
            max_lag=config.max_lag,
            gradient_exchange=config.gradient_exchange if linked else "off",
            timeout=config.round_timeout,
            **self.scheduling,
        )

    def _centralized(self) -> Centralized:
        data, active = self.experiment.data, self.config.active(self.registry.nodes)
        return Centralized(
            self.registry,
            self.clock,
            {"x": np.zeros(data.sample_shape, data.x_train.dtype), "y": data.y_test[0]},
            partial(PooledTraining, self.experiment, self.model, active),
            speed=self.config.server_speed,
        )
