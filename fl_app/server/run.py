"""One run on the server, from the moment that its nodes are connected to the saved models."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Self

from fl_app import atomic, run_folder
from fl_app.checkpoints import resumption
from fl_app.config import conditions
from fl_app.experiment import Experiment
from fl_app.server.assembly import parts_of
from fl_app.server.peer_scores import PeerScores
from fl_app.server.recorder import Recorder
from fl_app.server.results import Results
from fl_app.server.round_loop import Progress, RoundLoop
from fl_app.server.rows import Round, round_row
from fl_app.server.sites import Site
from fl_app.server.stopping import Stop
from fl_app.server.tracking import TrackedRun
from fl_app.server.uncompressed import UncompressedSchedule
from strategies.simulated.energy import Footprint
from thinwire_link.common.errors import describe
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics

_LAST_CALL_SECONDS = 5


class ServerRun:
    """Connects the model, the strategy, the round loop, the checkpoints and the recorder.

    As a context manager, it saves the model however the rounds end.
    """

    def __init__(self, experiment: Experiment, site: Site, tracked: TrackedRun) -> None:
        self._experiment = experiment
        self._config = config = experiment.config
        self._site = site
        self._tracked = tracked
        self._learner = experiment.learner
        self._learner.check()
        site.model_is_built()
        self._parts = parts_of(experiment, site, tracked.folder.path)
        self._strategy = config.strategy_class.for_run(self._parts)
        self._results = Results(tracked.folder, experiment, site.registry.nodes)
        self._progress = Progress(config, self._learner.initial, self._results.best)
        self._recorder = Recorder(tracked.folder, experiment, self._offer_model)
        self._peers = PeerScores(site.grid, site.registry, experiment, self._strategy)
        saved = {"strategy": self._strategy, "progress": self._progress, "recorder": self._recorder}
        self._checkpointer = site.checkpointer(
            tracked.checkpoint,
            config,
            site.grid,
            site.registry,
            saved,
            model=self._learner.outline,
            awaited=partial(self._strategy.replies_to_save, deployed=site.is_deployed),
        )
        self._uncompressed: UncompressedSchedule | None = None
        self._node_models: list[tuple[int, Weights]] = []
        self._has_started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error and self._has_started:
            self._rescue(error)
        self._recorder.close()
        self._strategy.close()

    def start_or_resume(self) -> None:
        """Describe a new run, or load the checkpoint. No file changes until all checks pass."""
        folder = self._tracked.folder
        checkpoint = self._tracked.checkpoint
        nodes = self._site.registry.nodes
        parameters = sum(array.size for array in self._learner.initial.values())
        inputs = resumption.hashed_inputs(self._config, self._site.registry, self._learner.outline)
        if resumption.has_results(folder):
            resumption.check_inputs(folder, inputs, nodes, parameters)
            inputs = checkpoint.start().get("inputs", {}) | inputs
            if checkpoint.round is None:
                self._recorder.check_shards(nodes)
        restored = self._checkpointer.restore()
        tables = checkpoint.saved_tables(self._recorder.next_round)
        self._tracked.begin()
        for path, rows in tables.items():  # The run makes the later rounds again.
            with atomic.replacing(path) as draft:
                draft.write_bytes(rows)
        if restored:
            self._note_changed_codecs()
        config = resumption.recorded(self._config.as_run_config())
        checkpoint.update_start(config=config, nodes=nodes, key=self._tracked.key, inputs=inputs)
        folder.update_info(config=resumption.recorded(self._experiment.resolved_config()))
        if restored:
            self._site.grid.take_count()  # The nodes' first replies were counted in round 0.
            self._recorder.write_round()
        else:
            self._results.describe_task()
            self._recorder.begin(nodes, parameters)
        self._has_started = True

    def _note_changed_codecs(self) -> None:
        folder = self._tracked.folder
        stored = self._tracked.checkpoint.start()["config"]
        for link, (before, _) in resumption.changed_codecs(stored, self._config).items():
            note = f"up to round {self._progress.number}, the {link} was {before}"
            folder.update_info(notes=[*folder.info().get("notes", []), note])

    def make_rounds(self) -> None:
        """Train until a stopping rule or the last round."""
        if UncompressedSchedule.is_needed(self._parts):
            self._uncompressed = UncompressedSchedule(self._parts, self._learner.initial)
        scoring = self._peers if self._config.own_models else self._results
        loop = RoundLoop(
            strategy=self._strategy,
            grid=self._site.grid,
            config=self._config,
            task=self._experiment.data.task,
            scorers=scoring.scorers(self._progress),
            record=self._record,
            cost=self._cost,
            epsilon_column=self._recorder.epsilon_column(self._site.registry.nodes),
            before_round=partial(self._site.before_round, self._progress),
            ends_run=lambda current: self._tracked.launcher.ends_run(round_row(current)),
        )
        self._recorder.end(*loop.run(self._progress))

    def save_results(self) -> None:
        """Save the models, and what describes them."""
        self._save_models(self._config.round_timeout)
        seconds = round(self._checkpointer.timer.spent, 3)
        self._tracked.folder.update_info(checkpoint_seconds=seconds)

    def hand_over(self) -> None:
        """Let each node choose between the run's model and what it would use otherwise."""
        self._has_started = False  # All is saved.
        if self._results.saved:
            self._site.hand_over(self._results, self._strategy)

    def _record(self, current: Round) -> None:
        progress = self._progress
        collect = self._collect_models if progress.stop and current.number else None
        current = self._site.after_round(current, self._strategy, self._recorder, collect)
        if self._config.own_models:
            self._peers.add_evaluations(current.metrics)
        last = bool(progress.stop or progress.failed_rounds)
        paused = progress.stop is Stop.ON_ROUND
        save = partial(self._checkpointer.after_round, current.number, last=last, paused=paused)
        self._recorder.record(current, save)

    def _offer_model(self) -> None:
        if not self._config.own_models:
            self._results.offer(self._progress)

    def _cost(self, number: int, metrics: RoundMetrics) -> tuple[float, Footprint]:
        if self._uncompressed:
            self._uncompressed.correct(number, metrics)
        if (seconds := metrics.simulated_seconds) is None:
            seconds = self._parts.clock.round(number, metrics, self._site.registry)
        energy = conditions.energy(self._config)
        return seconds, energy.of_round(metrics, averaging=not self._config.own_models)

    def _collect_models(self) -> None:
        self._node_models = list(self._handed_in(self._config.round_timeout))

    def _handed_in(self, timeout: float) -> Iterable[tuple[int, Weights]]:
        """Halt the nodes, and return their own models, if they have such."""
        self._strategy.halt(self._site.grid, timeout)
        return self._peers.models(timeout) if self._config.own_models else ()

    def _save_models(self, timeout: float) -> None:
        models = self._node_models or self._handed_in(timeout)
        if self._config.own_models:
            infos = self._site.registry.infos
            with_data = {shard for shard, info in infos.items() if info.examples}
            self._results.save_node_models(models, with_data, self._recorder.last_round)
        self._results.finish()

    def _rescue(self, cause: BaseException) -> None:
        """Save what the nodes hand in quickly. A fault here must not hide why the run ended."""
        if self._strategy.runs_without_server and str(cause) != run_folder.BY_REQUEST:
            return
        if self._config.own_models and not self._site.shows_unsaved_rounds:
            return
        try:
            with self._site.grid.housekeeping():
                self._save_models(_LAST_CALL_SECONDS)
        except Exception as error:
            logging.getLogger("flwr").warning("No model was saved: %s", describe(error))
