"""The end of a finished run: each node finds out whether it should use the run's model."""

from collections.abc import Mapping
from datetime import UTC, datetime

from flwr.app import MessageType

from fl_app import atomic
from fl_app.experiment import Experiment, verdicts
from fl_app.experiment.federated import ServerExperiment
from fl_app.federation import replay
from fl_app.federation.handover import (
    OFFER,
    RELEASE,
    Holdings,
    Offer,
    Release,
    as_content,
    from_content,
)
from fl_app.federation.trail import NETWORK, STEPS, Entry, Trail
from fl_app.grids.run_grid import RunGrid
from fl_app.run_folder import RunFolder
from fl_app.server.results import Results
from fl_app.server.tracking import TrackedRun
from fl_app.shelf import SHARED, Verdict
from strategies.base import NamedStrategy
from strategies.registry import NodeRegistry
from strategies.server import ServerStrategy
from thinwire_link.common.errors import PayloadError, one_line
from thinwire_link.protocol.whole import checksum

_RELEASE_SECONDS = 60
"""A device that does not answer by then gets its orders from `thinwire server`."""


def personalize(experiment: Experiment, nodes: int, results: Results, folder: RunFolder) -> None:
    """Fine-tune a copy for each simulated node, and save those that win."""
    shared = list(results.saved.values())
    found = {}
    for shard in range(nodes):
        client = experiment.client(nodes, shard)
        judged = verdicts.judge(client, shared, experiment.config.personal_epochs)
        found[shard] = judged.verdict
        is_own = judged.verdict.uses == "personal"
        weights = dict(zip(results.saved, judged.weights, strict=True))
        results.save_personal_model(shard, weights if is_own else None)
    results.write_alarms()
    _write_table(folder, found)


def _write_table(folder: RunFolder, found: Mapping[int, Verdict]) -> None:
    folder.replace("devices", ({"node": n, **found[n].model_dump()} for n in sorted(found)))


class Handover:
    """Makes a run's model the next version of its name, on the server and on the devices."""

    def __init__(
        self, experiment: ServerExperiment, grid: RunGrid, registry: NodeRegistry, run: TrackedRun
    ) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._grid = grid
        self._registry = registry
        self._run = run
        self.failures: dict[int, str] = {}
        """Why a device could not judge the version."""

    def make(self, results: Results, strategy: NamedStrategy) -> None:
        """Store the version, have the devices judge it, and only then let them use it."""
        config = self._config
        entry, frame = self._store(results, strategy)
        is_earlier = results.saved_round < results.last_round
        frame = frame or replay.whole_frame(results.saved)
        offer = Offer(
            number=entry.number,
            checksum=checksum(results.saved),
            beats_baseline=results.beats_baseline,
            steps=replay.joined([frame]) if is_earlier else b"",
        )
        answers = {} if config.pools_samples else self._offer(offer)
        found = {shard: answer.verdict for shard, answer in answers.items() if answer.verdict}
        _write_table(self._run.folder, found)
        version = {
            "name": config.name,
            "number": entry.number,
            "key": entry.key,
            "base": entry.base,
        }
        self._run.folder.update_info(version=version)
        self._run.check_for_stop()
        with Trail.changing(self._experiment.folder, config.name) as trail:
            trail.holds |= {shard: answer.exact for shard, answer in answers.items()}
            entry = trail.entry(entry.number)
            entry.status = "released"
            had_one = any(verdict.previous is not None for verdict in found.values())
            trail.has_older_models |= had_one and len(trail.finished) == 1
            is_taken = any(verdict.uses in ("shared", "personal") for verdict in found.values())
            entry.is_useful = is_taken if found else results.beats_baseline
        release = dict.fromkeys(answers, as_content(Release(orders=trail.orders)))
        with self._grid.housekeeping():
            self._registry.ask(
                self._grid, f"{MessageType.QUERY}.{RELEASE}", release, _RELEASE_SECONDS
            )

    def _store(self, results: Results, strategy: NamedStrategy) -> tuple[Entry, bytes]:
        """Write the version's files and its entry. Return that, and the frame of its run."""
        experiment = self._experiment
        config = self._config
        first = experiment.learner.initial
        frame = b""
        if isinstance(strategy, ServerStrategy):
            link, steps = strategy.downlink_steps()
            steps = steps[: max(len(steps) - (results.last_round - results.saved_round), 0)]
            frame = replay.frame_of_run(first, results.saved, link, steps)
        settings = {"start-model": experiment.model_name, "example": config.example}
        settings |= {"loss": config.loss, "pooled-range": config.pooled_range}
        with Trail.changing(experiment.folder, config.name) as trail:
            known = [entry.number for entry in trail.versions]
            known += [info.newest_version for info in self._registry.infos.values()]
            entry = Entry(
                number=max(known, default=0) + 1,
                run=str(self._run.folder.path),
                key=self._run.key,
                made=datetime.now(UTC).isoformat(timespec="seconds"),
                base=config.start_version,
                first_checksum=checksum(first),
                settings=settings,
                is_private=bool(config.dp_sgd),
                metric=experiment.learner.criterion,
                score=self._run.folder.info()["score"][experiment.learner.criterion],
            )
            folder = trail.folder(entry.number)
            folder.mkdir(exist_ok=True)
            replay.write_weights(folder / SHARED, results.saved)
            (folder / STEPS).write_bytes(frame)
            (folder / NETWORK).write_bytes(experiment.parcel.network)
            for path in folder.iterdir():
                atomic.flush(path)
            trail.versions.append(entry)
        return entry, frame

    def _offer(self, offer: Offer) -> dict[int, Holdings]:
        self._registry.refresh(self._grid)
        contents = dict.fromkeys(self._registry.node_ids, as_content(offer))
        kind = f"{MessageType.QUERY}.{OFFER}"
        replies = self._registry.ask(self._grid, kind, contents, self._config.round_timeout)
        answers = {}
        for shard, reply in replies.items():
            try:
                if reply.has_error():
                    raise PayloadError(reply.error.reason or "it did not answer")
                answers[shard] = from_content(Holdings, reply.content)
            except PayloadError as error:
                self.failures[shard] = one_line(f"it did not judge the model: {error}", 200)
        return answers
