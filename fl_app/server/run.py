"""One run on the server, from the moment that its nodes are connected to the saved models."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from clients.data.windows import Samples
from clients.keras_client import PROBE_SAMPLES
from clients.models.building import check_usable, get_weights, outline
from clients.privacy.checks import check_private
from clients.training.evaluation import Evaluator, set_weights
from fl_app import atomic, run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.checkpoints.checkpointer import Checkpointer
from fl_app.config import conditions
from fl_app.deployment.device_grid import DeviceGrid, largest_reply
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from fl_app.run_folder.recorder import Recorder
from fl_app.run_folder.rows import Round, round_row
from fl_app.server.assembly import Assembly
from fl_app.server.control import LauncherChannel
from fl_app.server.grid import RunGrid
from fl_app.server.peer_scores import PeerScores
from fl_app.server.round_loop import Progress, RoundLoop, Scorer, Scorers
from fl_app.server.stopping import Stop
from fl_app.server.uncompressed import UncompressedSchedule
from strategies.base import RunHooks
from strategies.registry import NodeRegistry
from strategies.simulated.energy import Footprint
from thinwire_link.common.errors import describe
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics, Status

_LAST_CALL_SECONDS = 5


class ServerRun:
    """Connects the strategy, the round loop, the checkpoints and the recorder of one run.

    In deployment, `fleet` is the grid beneath `grid`.
    """

    def __init__(
        self,
        experiment: Experiment,
        registry: NodeRegistry,
        folder: RunFolder,
        grid: RunGrid,
        fleet: DeviceGrid | None = None,
    ) -> None:
        self.experiment, self.config, self.registry = experiment, experiment.config, registry
        self.folder, self.grid, self.deployed = folder, grid, fleet is not None
        self.fleet, self._met = fleet, 0
        self._node_models: list[tuple[int, Weights]] = []
        """Devices hand these in within the last round, so that its `link_bytes` has them."""
        self.model = experiment.build_model()
        check_usable(self.model, experiment.model_spec)
        if self.config.dp_sgd:
            check_private(self.model)
        self.initial = get_weights(self.model)
        self.assembly = Assembly(experiment, registry, self.model)
        self.recorder = Recorder(folder, experiment, self.model)
        self.peers = self._peer_scores(self.config.round_timeout)
        self.progress = Progress(self.config, self.initial)
        self._uncompressed: UncompressedSchedule | None = None
        if fleet:
            fleet.limit_replies(largest_reply(self.config, self.initial, registry.nodes))

    def run(self, key: str, begin: Callable[[], None]) -> None:
        """Train from the start or the checkpoint, and save the model however the run ends.

        `begin` is called once nothing is left to refuse, and before any file changes.
        """
        launcher = LauncherChannel(self.config.launcher_dir)
        with self.assembly.strategy(scratch=self.folder.path, deployed=self.deployed) as strategy:
            self.peers.reports = strategy.reported_scores
            checkpointer = Checkpointer(
                Checkpoint(self.folder),
                self.config,
                self.grid,
                self.registry,
                {"strategy": strategy, "progress": self.progress, "recorder": self.recorder},
                model=outline(self.model),
                awaited=partial(strategy.replies_to_save, deployed=self.deployed),
                deployed=self.deployed,
            )
            self._start(checkpointer, key, begin)
            if UncompressedSchedule.is_needed(self.assembly.parts):
                self._uncompressed = UncompressedSchedule(self.assembly.parts, self.initial)
            loop = RoundLoop(
                strategy=strategy,
                grid=self.grid,
                config=self.config,
                task=self.experiment.data.task,
                scorers=self._scorers(),
                record=partial(self._record, checkpointer, strategy),
                cost=self._cost,
                before_round=self._wait_for_quorum,
                ends_run=lambda current: launcher.ends_run(round_row(current)),
            )
            try:
                self.recorder.end(*loop.run(self.progress))
                self._save_models(strategy, self.config.round_timeout)
                self.folder.update_info(checkpoint_seconds=round(checkpointer.timer.spent, 3))
            except BaseException as error:
                self._rescue(strategy, error)
                raise
            finally:
                self.recorder.close()

    def _start(self, checkpointer: Checkpointer, key: str, begin: Callable[[], None]) -> None:
        checkpoint, nodes = checkpointer.checkpoint, self.registry.nodes
        inputs = resumption.hashed_inputs(self.config, self.registry, checkpointer.model)
        if resumption.has_results(self.folder):
            resumption.check_inputs(self.folder, inputs, nodes, self.model.count_params())
            inputs = checkpoint.start().get("inputs", {}) | inputs
            if checkpoint.round is None:
                self.recorder.check_shards(nodes)
        restored = checkpointer.restore()
        tables = checkpoint.saved_tables(self.recorder.next_round)
        begin()
        for path, rows in tables.items():  # The run makes the later rounds again.
            with atomic.replacing(path) as draft:
                draft.write_bytes(rows)
        config = resumption.recorded(self.config.as_run_config())
        checkpoint.update_start(config=config, nodes=nodes, key=key, inputs=inputs)
        self.folder.update_info(config=resumption.recorded(self.experiment.resolved_config()))
        if restored:
            self.grid.take_count()  # The nodes' first replies were counted in round 0.
            self.recorder.write_round(self.progress.weights)
        else:
            self.recorder.begin(nodes)

    def _wait_for_quorum(self) -> None:
        if self.deployed and not (self.config.pools_samples and self.progress.has_trained):
            self.registry.wait_for_quorum(self.grid, self.config.quorum)

    def _scorers(self) -> Scorers:
        if self.config.own_models:
            return self.peers.scorers
        data, held = self.experiment.data, self.experiment.plan(self.registry.nodes).validation
        tested = np.arange(len(data.y_test))
        return Scorers(
            test=self._scorer(data.x_test, data.y_test, tested),
            validate=self._scorer(data.x_train, data.y_train, held),
            probe=self._scorer(data.x_test, data.y_test, tested[:PROBE_SAMPLES]),
        )

    def _peer_scores(self, timeout: float) -> PeerScores:
        return PeerScores(self.grid, self.registry, self.experiment.data.num_classes, timeout)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.model, self.experiment.data.task)

    def _scorer(self, x: Samples, y: NDArray, indices: NDArray) -> Scorer:
        def score(weights: Weights) -> dict[str, float]:
            if not len(indices):
                return {}
            set_weights(self.model, list(weights.values()))
            return self._evaluator.score(x, indices, y[indices]).columns

        return score

    def _record(
        self, checkpointer: Checkpointer, strategy: RunHooks, current: Round, weights: Weights
    ) -> None:
        if self.fleet:
            current = self._on_devices(self.fleet, strategy, current)
        if self.config.own_models:
            self.peers.add_evaluations(current.metrics)
        last = bool(self.progress.stop or self.progress.failed_rounds)
        paused = self.progress.stop is Stop.ON_ROUND
        save = partial(checkpointer.after_round, current.number, last=last, paused=paused)
        self.recorder.record(current, weights, save)

    def _on_devices(self, fleet: DeviceGrid, strategy: RunHooks, current: Round) -> Round:
        """End a round on devices, and return it with the bytes of their sockets."""
        trained = [o.shard for o in current.metrics.outcomes if o.status is Status.TRAINED]
        fleet.note_trained(current.number, trained)
        if self.progress.stop and current.number:
            with self.grid.housekeeping():
                strategy.send_final_model(self.grid, current.number)
                self._node_models = list(self._collected(strategy, self.config.round_timeout))
        if self._met < len(self.registry.infos):
            self._met = len(self.registry.infos)
            self.recorder.update_shards(self.registry.nodes, self.registry.infos)
        size = fleet.take_link_bytes()
        link_bytes = None if size is None else size + current.metrics.direct_bytes
        return replace(current, link_bytes=link_bytes)

    def _cost(self, number: int, metrics: RoundMetrics) -> tuple[float, Footprint]:
        if self._uncompressed:
            self._uncompressed.correct(number, metrics)
        if (seconds := metrics.simulated_seconds) is None:
            seconds = self.assembly.clock.round(number, metrics, self.registry)
        energy = conditions.energy(self.config)
        return seconds, energy.of_round(metrics, averaging=not self.config.own_models)

    def _collected(self, strategy: RunHooks, timeout: float) -> Iterable[tuple[int, Weights]]:
        """Halt the nodes, and return their own models, if they have such."""
        strategy.halt(self.grid, timeout)
        return self._peer_scores(timeout).models(self.initial) if self.config.own_models else ()

    def _save_models(self, strategy: RunHooks, timeout: float) -> None:
        models = self._node_models or self._collected(strategy, timeout)
        if self.config.own_models:
            self.recorder.save_node_models(models, self.registry.infos)
        self.recorder.save_model()
        if weights := self.recorder.saved_weights:
            data = self.experiment.data
            set_weights(self.model, list(weights.values()))
            score = self._evaluator.score(data.x_test, np.arange(len(data.y_test)), data.y_test)
            self.recorder.describe_model(score.predictions)

    def _rescue(self, strategy: RunHooks, cause: BaseException) -> None:
        """Save what the nodes hand in quickly. A fault here must not hide why the run ended."""
        if strategy.runs_without_server and str(cause) != run_folder.BY_REQUEST:
            return
        try:
            with self.grid.housekeeping():
                self._save_models(strategy, _LAST_CALL_SECONDS)
        except Exception as error:
            logging.getLogger("flwr").warning("No model was saved: %s", describe(error))
