"""Where a run's nodes are: simulated, or on devices. All that differs on the server is here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from flwr.serverapp import Grid

from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpointer import Checkpointer, DeviceCheckpointer, EagerCheckpointer
from fl_app.experiment import Experiment, cluster, programs
from fl_app.experiment.federated import ServerExperiment
from fl_app.experiment.on_device import LOST_VERSION
from fl_app.federation.trail import Trail
from fl_app.grids.device_grid import DeviceGrid, largest_reply
from fl_app.grids.run_grid import RunGrid
from fl_app.server import handover
from fl_app.server.recorder import Recorder
from fl_app.server.results import Results
from fl_app.server.round_loop import Progress
from fl_app.server.rows import Round
from fl_app.server.tracking import TrackedRun
from strategies.base import NamedStrategy
from strategies.registry import NodeInfo, NodeRegistry
from thinwire_link.common.errors import FederationError, one_line
from thinwire_link.common.reports import Status


class Site:
    """Simulated nodes. All of them must connect, and a checkpoint holds their states too."""

    is_deployed = False
    checkpointer = Checkpointer
    shows_unsaved_rounds = True

    def __init__(self, experiment: Experiment, grid: Grid, run: TrackedRun) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._engine_grid = grid
        self._run = run
        self.grid = RunGrid(grid, run.check_for_stop, simulated=not self.is_deployed)
        self.registry = NodeRegistry(
            check=experiment.admit,
            timeout=self._config.round_timeout,
            join_timeout=self._config.join_timeout,
        )

    @staticmethod
    def of(experiment: Experiment, grid: Grid, run: TrackedRun) -> "Site":
        """Return the site that an engine's grid leads to."""
        if fleet := DeviceGrid.of(grid):
            return Devices(experiment, fleet, run)
        privacy = experiment.config.dp_sgd
        kind = PrivateSimulation if privacy and privacy.noise == "secret" else Site
        return kind(experiment, grid, run)

    @contextmanager
    def connected(self) -> Iterator["Site"]:
        """Wait for the nodes, check the settings against them, and keep them for the block."""
        with ExitStack() as stack:
            self._wait_for_nodes(stack)
            self._experiment.check(self.registry.nodes, deployed=self.is_deployed)
            if not resumption.has_results(self._run.folder):
                self._run.checkpoint.update_start(nodes=self.registry.nodes)
                self._prepare_first_round()
            self._prepare_nodes()
            yield self

    def _wait_for_nodes(self, stack: ExitStack) -> None:
        if self._config.ray_address:
            stop = self._run.check_for_stop
            self._shared_data = cluster.share(self._experiment, self._engine_grid, stop)
        self.registry.wait(self.grid)

    def _prepare_first_round(self) -> None:
        """Do what a resumed run has already done."""

    def _prepare_nodes(self) -> None:
        """Give the nodes what they lack to train."""

    def model_is_built(self) -> None:
        """Do what depends on the model's size."""

    def before_round(self, progress: Progress) -> None:
        """Wait until a round can start."""

    def after_round(
        self,
        current: Round,
        strategy: NamedStrategy,
        recorder: Recorder,
        collect_models: Callable[[], None] | None,
    ) -> Round:
        """Return a round as it is recorded. Only the last one has `collect_models`."""
        return current

    def hand_over(self, results: Results, strategy: NamedStrategy) -> None:
        """Do what follows a finished run."""
        if self._config.personal_epochs:
            handover.personalize(self._experiment, self.registry.nodes, results, self._run.folder)


class PrivateSimulation(Site):
    """Simulated nodes with secret noise. A resume takes their ledgers back to the checkpoint.

    So nothing of a later round may reach the run folder, or ε would not count it.
    """

    checkpointer = EagerCheckpointer
    shows_unsaved_rounds = False


class Devices(Site):
    """Real devices. They come and go, keep their own state, and have their sockets measured."""

    is_deployed = True
    checkpointer = DeviceCheckpointer

    def __init__(self, experiment: Experiment, grid: DeviceGrid, run: TrackedRun) -> None:
        super().__init__(experiment, grid, run)
        self._fleet = grid
        self._federation = experiment if isinstance(experiment, ServerExperiment) else None
        self._met = 0
        self._prepared: dict[int, NodeInfo] = {}
        self._troubles: dict[str, str] = {}

    def _wait_for_nodes(self, stack: ExitStack) -> None:
        if self._federation:
            stack.enter_context(self._federation.federation_held())
            self.registry.nodes = self._federation.nodes
            self.registry.removed = self._federation.removed
        shards = range(self.registry.nodes)
        parcels = list(map(self._federation.parcel_for, shards)) if self._federation else []
        self._fleet.begin(bytes.fromhex(self._run.key), self._config, parcels)
        if self._federation:
            self._federation.prepare_program()
        self.registry.on_refusal = self._sit_out
        self.registry.on_absence = partial(self._run.launcher.tell, "awaited")
        # Only a federation's server can do without a shard, and pooled samples cannot come later.
        can_lack = self._federation and not self._config.pools_samples
        may_start = can_lack or self._run.checkpoint.round is not None
        self.registry.wait(self.grid, enough=self._config.quorum if may_start else 0)

    def _prepare_nodes(self) -> None:
        """Send the program to each device that trains with LiteRT, now and whenever one joins."""
        registry = self.registry
        registry.on_admission = self._prepare_nodes
        infos = {shard: registry.infos[shard] for shard in registry.node_ids}
        new = {
            n: info
            for n, info in infos.items()
            if info.program and self._prepared.get(n) is not info
        }
        self._prepared |= new
        contents = {
            n: programs.as_content(self._experiment.program, info.program)
            for n, info in new.items()
        }
        timeout = self._config.round_timeout
        for shard, reply in registry.ask(
            self.grid, f"query.{programs.ACTION}", contents, timeout
        ).items():
            if reply.has_error():
                cause = one_line(reply.error.reason or "it did not take the model's program")
                self._sit_out(registry.node_ids.pop(shard), cause)
                if len(registry.node_ids) < self._config.quorum:
                    raise FederationError(f"node {shard} could not start: {cause}")

    def _sit_out(self, node: int, cause: str) -> None:
        """Note why a device takes no part."""
        cause = cause.removeprefix("a node could not start: ")
        shard = self._fleet.note_refusal(node, cause)
        self._troubles["a device" if shard is None else f"device {shard}"] = cause
        if self._federation and shard is not None and LOST_VERSION in cause:
            with Trail.changing(self._federation.folder, self._config.name) as trail:
                trail.holds.pop(shard, None)

    def hand_over(self, results: Results, strategy: NamedStrategy) -> None:
        """Make the model a version, and record the devices' troubles and the last bytes."""
        if self._federation:
            made = handover.Handover(self._federation, self.grid, self.registry, self._run)
            made.make(results, strategy)
            self._troubles |= {f"device {n}": cause for n, cause in made.failures.items()}
        size = self._fleet.take_link_bytes()
        self._run.folder.update_info(troubles=self._troubles, handover_bytes=size)

    def _prepare_first_round(self) -> None:
        if self._federation:
            self._federation.fit_scale_to_devices(self.registry, self.grid, self._fleet)

    def model_is_built(self) -> None:
        """Refuse replies that are longer than this model could make them."""
        first = self._experiment.learner.initial
        self._fleet.limit_replies(largest_reply(self._config, first, self.registry.nodes))

    def before_round(self, progress: Progress) -> None:
        """Wait for a quorum, unless the server has all samples and trains alone."""
        if not (self._config.pools_samples and progress.has_trained):
            self.registry.wait_for_quorum(self.grid, self._config.quorum)

    def after_round(
        self,
        current: Round,
        strategy: NamedStrategy,
        recorder: Recorder,
        collect_models: Callable[[], None] | None,
    ) -> Round:
        """Add the sockets' bytes. The last round's include the final models, in both directions."""
        outcomes = current.metrics.outcomes
        trained = [outcome.shard for outcome in outcomes if outcome.status is Status.TRAINED]
        self._fleet.note_trained(current.number, trained)
        if collect_models:
            with self.grid.housekeeping():
                strategy.send_final_model(self.grid, current.number)
                collect_models()
        if self._met < len(self.registry.infos):
            self._met = len(self.registry.infos)
            recorder.update_shards(self.registry.nodes, self.registry.infos)
        size = self._fleet.take_link_bytes()
        link_bytes = None if size is None else size + current.metrics.direct_bytes
        return replace(current, link_bytes=link_bytes)
