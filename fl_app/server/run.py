"""One run on the server, from nodes that are ready to the saved models."""

import logging
from functools import cached_property, partial

import numpy as np
from flwr.serverapp import Grid
from numpy.typing import NDArray

from clients.models.building import get_weights, outline
from clients.training.evaluation import Evaluator
from fl_app import run_folder
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.checkpoints.checkpointer import Checkpointer
from fl_app.config import conditions
from fl_app.deployment.fleet_grid import FleetGrid, largest_reply
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from fl_app.run_folder.recorder import Recorder
from fl_app.run_folder.rows import Round
from fl_app.server.assembly import Assembly
from fl_app.server.metering import MeteredGrid
from fl_app.server.peer_scores import PeerScores
from fl_app.server.round_loop import Judge, Progress, RoundLoop
from fl_app.server.steady_grid import SteadyGrid
from strategies.base import RunHooks
from strategies.registry import NodeRegistry
from strategies.simulated.energy import Footprint
from thinwire_link.common.errors import describe
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics

_LAST_CALL_SECONDS = 5


class ServerRun:
    """`metered` is `grid` with its counts, and raises once the run is asked to stop.

    In deployment, `fleet` lies beneath both.
    """

    def __init__(
        self,
        experiment: Experiment,
        registry: NodeRegistry,
        folder: RunFolder,
        grid: SteadyGrid,
        metered: MeteredGrid,
        fleet: FleetGrid | None = None,
    ) -> None:
        self.experiment, self.config, self.registry = experiment, experiment.config, registry
        self.folder, self.grid, self.metered, self.fleet = folder, grid, metered, fleet
        self.model = experiment.build_model()
        self.initial = get_weights(self.model)
        self.assembly = Assembly(experiment, registry, self.model)
        self.recorder = Recorder(folder, experiment, self.model)
        self.peers = self._peer_scores(metered, self.config.round_timeout)
        self.progress = Progress(self.config, self.initial)
        if fleet:
            fleet.max_reply = largest_reply(self.config, self.initial, registry.nodes)

    def run(self) -> None:
        """Train from the start or the checkpoint, and save what there is however the run ends."""
        deployed = self.fleet is not None
        with self.assembly.strategy(scratch=self.folder.path, deployed=deployed) as strategy:
            self.peers.reports = strategy.reported_scores
            checkpointer = self._checkpointer(strategy)
            self._begin(checkpointer)
            test, validate = self._judges()
            loop = RoundLoop(
                strategy=strategy,
                grid=self.metered,
                config=self.config,
                test=test,
                validate=validate,
                record=partial(self._record, checkpointer),
                cost=self._cost,
                before_round=self._wait_for_quorum,
            )
            try:
                self.recorder.end(*loop.go_on(self.progress))
                self._save(strategy, self.metered, self.config.round_timeout)
                self.folder.update_info(checkpoint_seconds=round(checkpointer.timer.spent, 3))
            except BaseException as error:
                self._rescue(strategy, error)
                raise

    def _checkpointer(self, strategy: RunHooks) -> Checkpointer:
        return Checkpointer(
            Checkpoint(self.folder),
            self.config,
            self.grid,
            self.registry,
            {"strategy": strategy, "progress": self.progress, "recorder": self.recorder},
            model=outline(self.model),
            awaited=partial(strategy.replies_to_save, deployed=self.fleet is not None),
            deployed=self.fleet is not None,
        )

    def _begin(self, checkpointer: Checkpointer) -> None:
        if not checkpointer.restore():
            self.recorder.begin(self.registry.nodes)
            return
        self.metered.take_count()  # The nodes' greetings were counted in round 0.
        checkpointer.checkpoint.update_start(config=self.config.as_run_config())
        self.folder.update_info(config=self.experiment.resolved_config())
        self.recorder.write_round(self.progress.weights)

    def _wait_for_quorum(self) -> None:
        if self.fleet and not (self.config.pools_samples and self.progress.fruitful):
            self.registry.wait_for_quorum(self.metered, self.config.quorum)

    def _judges(self) -> tuple[Judge, Judge]:
        if self.config.own_models:
            return self.peers.test, self.peers.validate
        data, held = self.experiment.data, self.experiment.plan(self.registry.nodes).validation
        test = self._judge(data.x_test, data.y_test, np.arange(len(data.y_test)))
        return test, self._judge(data.x_train, data.y_train, held)

    def _peer_scores(self, grid: Grid, timeout: float) -> PeerScores:
        return PeerScores(grid, self.registry, self.experiment.data.num_classes, timeout)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.model)

    def _judge(self, x: NDArray, y: NDArray, indices: NDArray) -> Judge:
        def score(weights: Weights) -> tuple[float, float]:
            self.model.set_weights(list(weights.values()))
            result = self._evaluator.score(x, indices, y[indices])
            return result.accuracy, result.loss

        return score

    def _record(self, checkpointer: Checkpointer, current: Round, weights: Weights) -> None:
        if self.config.own_models:
            current = self.peers.added_to(current)
        last = bool(self.progress.stop or self.progress.barren)
        self.recorder.record(
            current, weights, partial(checkpointer.after_round, current.number, last=last)
        )

    def _cost(self, number: int, metrics: RoundMetrics) -> tuple[float, Footprint]:
        if (seconds := metrics.simulated_seconds) is None:
            seconds = self.assembly.clock.round(number, metrics, self.registry)
        energy = conditions.energy(self.config)
        return seconds, energy.of_round(metrics, averaging=not self.config.own_models)

    def _save(self, strategy: RunHooks, grid: Grid, timeout: float) -> None:
        strategy.halt(grid, timeout)
        if self.config.own_models:
            models = self._peer_scores(grid, timeout).models(self.initial)
            self.recorder.save_node_models(models, self.registry.infos)
        self.recorder.save_model()

    def _rescue(self, strategy: RunHooks, cause: BaseException) -> None:
        """Save what the nodes hand in quickly. A fault here must not hide why the run ended."""
        if strategy.runs_without_server and str(cause) != run_folder.BY_REQUEST:
            return  # The devices go on without the server.
        try:
            self._save(strategy, self.grid, _LAST_CALL_SECONDS)
        except Exception as error:
            logging.getLogger("flwr").warning("No model was saved: %s", describe(error))
