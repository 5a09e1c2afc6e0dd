"""One run on the server, from the moment that its nodes are connected to the saved models."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from clients.data.windows import Samples
from clients.keras_client import PROBE_SAMPLES
from clients.models.building import check_usable, get_weights, outline
from clients.privacy.checks import check_private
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
from fl_app.server.best_round import BestRound
from fl_app.server.control import LauncherChannel
from fl_app.server.grid import RunGrid
from fl_app.server.peer_scores import PeerScores
from fl_app.server.results import Results
from fl_app.server.round_loop import Progress, RoundLoop, Scorer, Scorers
from fl_app.server.stopping import Stop
from fl_app.server.uncompressed import UncompressedSchedule
from strategies.base import RunHooks
from strategies.registry import NodeRegistry
from strategies.simulated.energy import Footprint
from thinwire_link.common.errors import describe
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics, Status

_LAST_CALL_SECONDS = 5
_WATCHED_SAMPLES = 256
"""Without validation samples, so many training samples show whether training has got worse."""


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
        self.results = Results(folder, experiment, registry.nodes, self.model)
        self.recorder = Recorder(folder, experiment, self._offer_model)
        task = experiment.data.task
        by_metric = self.results.criterion == task.metric and self.config.class_weights == "none"
        self.best = BestRound(task.metric * by_metric, lower_is_better=task.lower_is_better)
        self.peers = self._peer_scores(self.config.round_timeout)
        self.progress = Progress(self.config, self.initial, self.best)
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
            self.recorder.write_round()
        else:
            self.results.describe_task()
            self.recorder.begin(nodes, self.model.count_params())

    def _wait_for_quorum(self) -> None:
        if self.deployed and not (self.config.pools_samples and self.progress.has_trained):
            self.registry.wait_for_quorum(self.grid, self.config.quorum)

    def _scorers(self) -> Scorers:
        config = self.config
        if config.own_models:
            return self.peers.scorers(validates=config.validates)
        data = self.experiment.data
        plan = self.experiment.plan(self.registry.nodes)
        tested = np.arange(len(data.y_test))
        validates = config.validates or (self.experiment.holds_out and len(plan.validation) > 0)
        dealt = np.concatenate([shard.train for shard in plan.shards])
        if len(dealt) and not config.dp_sgd:
            rng = generator(config.seed, "watched")
            watched = rng.permutation(np.unique(dealt))[:_WATCHED_SAMPLES]
            probe = self._scorer(data.x_train, data.y_train, watched, chooses=True)
        else:
            probe = self._scorer(data.x_test, data.y_test, tested[:PROBE_SAMPLES])
        return Scorers(
            test=self._scorer(data.x_test, data.y_test, tested),
            validate=self._scorer(data.x_train, data.y_train, plan.validation, chooses=True),
            validates=validates,
            probe=probe,
        )

    def _peer_scores(self, timeout: float) -> PeerScores:
        return PeerScores(self.grid, self.registry, self.experiment.data.num_classes, timeout)

    def _scorer(self, x: Samples, y: NDArray, indices: NDArray, *, chooses: bool = False) -> Scorer:
        """`chooses` says that these samples decide which round's model is saved."""

        def score(weights: Weights) -> dict[str, float]:
            if not len(indices):
                return {}
            found = self.results.score(weights, x, y, indices)
            if chooses and math.isfinite(found.loss):
                self.best.consider(self.progress.number, weights, found)
            return found.columns

        return score

    def _offer_model(self) -> None:
        """A run that has met its target ends with the model that met it."""
        if self.config.own_models:
            return
        if self.best.is_preferred and self.progress.stop is not Stop.TARGET:
            self.results.offer(self.best.number, self.best.weights)
        else:
            self.results.offer(self.progress.number, self.progress.weights)

    def _record(self, checkpointer: Checkpointer, strategy: RunHooks, current: Round) -> None:
        if self.fleet:
            current = self._on_devices(self.fleet, strategy, current)
        if self.config.own_models:
            self.peers.add_evaluations(current.metrics)
        last = bool(self.progress.stop or self.progress.failed_rounds)
        paused = self.progress.stop is Stop.ON_ROUND
        save = partial(checkpointer.after_round, current.number, last=last, paused=paused)
        self.recorder.record(current, save)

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
            with_data = {shard for shard, info in self.registry.infos.items() if info.examples}
            self.results.save_node_models(models, with_data, self.recorder.last_round)
        self.results.finish()

    def _rescue(self, strategy: RunHooks, cause: BaseException) -> None:
        """Save what the nodes hand in quickly. A fault here must not hide why the run ended."""
        if strategy.runs_without_server and str(cause) != run_folder.BY_REQUEST:
            return
        try:
            with self.grid.housekeeping():
                self._save_models(strategy, _LAST_CALL_SECONDS)
        except Exception as error:
            logging.getLogger("flwr").warning("No model was saved: %s", describe(error))
