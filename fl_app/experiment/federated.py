"""The experiment of a federation's server, which holds none of the devices' data."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from flwr.serverapp import Grid
from numpy.typing import NDArray

from clients.data import Dataset
from clients.data.private import described_by_test_set
from clients.data.scaling import Scaling, chosen_scaling
from clients.data.windows import values_of
from clients.models.choice import PYTHON_PREFIX
from clients.shards import Plan
from clients.shards.local_data import LocalData
from fl_app import migration
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config, keys_with, load_config
from fl_app.config.types import Flag
from fl_app.experiment import DealtExperiment, Experiment, NeedsCode, programs, ranges
from fl_app.federation import replay
from fl_app.federation.folders import (
    STATE,
    ServerSettings,
    server_folder,
)
from fl_app.federation.parcel import Parcel
from fl_app.federation.trail import EXAMPLE_SETTINGS, NETWORK, STEPS, Entry, Trail
from fl_app.grids.device_grid import DeviceGrid
from fl_app.run_folder import RunFolder
from fl_app.shelf import MODELS, PROGRAM, SHARED
from strategies.registry import NodeInfo, NodeRegistry
from strategies.text_file import read_json
from thinwire_link import Codec, Link
from thinwire_link.codecs.catalog import parse, parse_built_in, spell
from thinwire_link.common.errors import FederationError, InputError, one_line
from thinwire_link.common.notation import names_a_module
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import varint

_AGAIN = "run thinwire federate with it"


def experiment_of(config: Config) -> Experiment:
    """Return the server's experiment."""
    return ServerExperiment(config) if config.federation else Experiment(config)


@dataclass(frozen=True)
class _ReportedPlan(Plan):
    counts: NDArray

    def label_counts(self, classes: int) -> NDArray:
        return self.counts


class ServerExperiment(DealtExperiment):
    """The server's experiment. It has the test and validation samples, and no shard."""

    def __init__(self, config: Config) -> None:
        self.folder = server_folder(config.path(config.federation))
        self.settings = ServerSettings.read(self.folder)
        self.nodes = self.settings.nodes
        if config.resume:  # A device that was added later waits for a new run.
            started = Checkpoint(RunFolder(config.path(config.output_dir))).start()
            self.nodes = min(self.nodes, started.get("nodes", self.nodes))
        self.removed = [n for n in self.settings.shut_out(self.folder) if n < self.nodes]
        self._own_uplinks: dict[int, Codec] = {}
        self._lacks_program = ""
        self._catching_up: dict[int, bytes] = {}
        self._spent: dict[int, float] = {}
        self.trail = Trail.read(self.folder, config.name)
        stored = self.trail.example_folder(config.example)
        prepared = (
            read_json(stored / EXAMPLE_SETTINGS) if config.example else self.settings.settings
        )
        self._prepared = load_config({**prepared, "base-dir": config.base_dir})
        if config.start_version:
            network = self.trail.folder(config.start_version) / NETWORK
            self._received = Parcel(network=network.read_bytes())
        local_data = LocalData.read(stored, migration.description)
        self._counts = np.zeros((self.nodes, local_data.data.num_classes), np.int64)
        plan = _ReportedPlan(**vars(local_data.plan(None, self.nodes)), counts=self._counts)
        self._is_described_anew = False
        self._example = self._described(local_data.data, config)
        super().__init__(config, self._example, plan)

    def _described(self, data: Dataset, config: Config) -> Dataset:
        """Return the server's data with a description that shows nothing of private samples."""
        if data.is_private or not (config.dp_sgd and self._data_options(config).is_private):
            return data
        if self.settings.own_data:
            return replace(data, is_private=True)
        lacks_class = data.task.has_classes and len(np.unique(data.y_test)) < data.num_classes
        if data.columns is not None or lacks_class:
            found = "classes" if data.columns is None else "columns' categories and ranges"
            raise InputError(f"privacy: the {found} come from the devices' samples; {_AGAIN}")
        self._is_described_anew = True
        data = described_by_test_set(data)
        scaling = chosen_scaling(config.input_scaling, values_of(data.x_test), data.scaling)
        return replace(data, scaling=scaling)

    @property
    def _kept_program(self) -> Path:
        return self.folder / MODELS / self.config.name / PROGRAM

    def prepare_program(self) -> None:
        """Check the program of an earlier run, while the devices start. `admit` reports errors."""
        if self._kept_program.exists():
            with suppress(InputError):
                _ = self.program

    def _stored_weights(self, fresh: Weights) -> Weights:
        return replay.read_weights(self.trail.folder(self.config.start_version) / SHARED)

    def parcel_for(self, shard: int) -> Parcel:
        """Return the `parcel` with what one device lacks of the version to go on from."""
        number = self.config.start_version
        if not number:
            return self.parcel
        if way := self.trail.way_to(number, shard):
            if way[0].number not in self._catching_up:
                self._catching_up[way[0].number] = self._steps_along(way)
            return replace(self.parcel, steps=self._catching_up[way[0].number])
        is_described = self.config.example == self.trail.entry(number).settings["example"]
        return (
            replace(self.parcel, description=b"")
            if self.config.example and is_described
            else self.parcel
        )

    def _steps_along(self, way: list[Entry]) -> bytes:
        """Return the frames of these versions' runs, or the whole model if that is shorter."""
        whole = varint(0) + replay.joined([replay.whole_frame(self.learner.initial)])
        frames = [(self.trail.folder(entry.number) / STEPS).read_bytes() for entry in way]
        has_start = way[0].base or way[0].first_checksum == self.fresh_checksum
        if not (has_start and all(frames)):
            return whole
        return min(varint(way[0].base) + replay.joined(frames), whole, key=len)

    @cached_property
    def parcel(self) -> Parcel:
        """What all devices need besides their folders, the settings and any code."""
        try:
            parcel = self.model_parcel()
        except NeedsCode as cause:
            if self.model_name.startswith(PYTHON_PREFIX):
                raise InputError(f"model: {cause}; name its function as module:function") from None
            parcel = Parcel()
        if parcel.weights and self.settings.accept_code and names_a_module(self.model_name):
            parcel = Parcel()  # The function gives those weights without any bytes.
        if self.config.example:
            return parcel.describing(self._example, whole=True)
        return parcel.describing(self.data) if self._is_described_anew else parcel

    @property
    def knows_labels(self) -> bool:
        """Whether the devices tell their label counts, and not only their totals."""
        return not self.config.is_discreet

    @property
    def scaling(self) -> Scaling:
        """The scaling of the whole federation."""
        return self.data.scaling

    def check(self, nodes: int, *, deployed: bool = True) -> None:
        """Also refuse settings that the folders were not written for."""
        config = self.config
        prepared = self._prepared
        if nodes != self.nodes:
            raise InputError(f"nodes: the federation has {self.nodes}, not {nodes}")
        if self.removed and config.quorum > (left := nodes - len(self.removed)):
            raise InputError(f"quorum: it is {config.quorum}, but only {left} devices are left")
        if config.history != "all" and self.data.columns is None:
            raise InputError("history: it is for tables, and the data is none")
        given = config.as_run_config()
        dealt = prepared.as_run_config() | {"window": (self.data.columns or {}).get("window", 1)}
        if config.window == "auto":
            given["window"] = dealt["window"]
        for key in (key for key in keys_with(Flag.DEALING) if given[key] != dealt[key]):
            raise InputError(f"{key}: the devices' data was dealt with {dealt[key]!r}; {_AGAIN}")
        if (config.validates and not prepared.validates) or (
            config.nodes_validate and not prepared.nodes_validate
        ):
            rule = next(k for k in ("target-accuracy", "target-loss", "patience") if given[k])
            raise InputError(f"{rule}: the folders have no validation samples for it; {_AGAIN}")
        if config.dp_sgd and config.own_models and not prepared.own_models:
            raise InputError(
                f"privacy: devices withhold scores of their own samples, and under strategy="
                f"{config.strategy} they need the server's test set; {_AGAIN}"
            )
        super().check(nodes, deployed=deployed)

    def fit_scale_to_devices(self, registry: NodeRegistry, grid: Grid, fleet: DeviceGrid) -> None:
        """Widen the model's scale if devices have readings far outside the example's."""
        if self.settings.own_data and (
            wider := ranges.pooled_range(self.data, self.config, registry, grid)
        ):
            self.rescale(wider)
            self.forget_model()
            fleet.change_settings(self.config)

    def _stored_keys(self) -> list[str]:
        prepared = self._prepared.as_run_config()
        return [key for key, value in self.config.as_run_config().items() if value == prepared[key]]

    def peer_addresses(self) -> list[str]:
        """Return the addresses in the server's folder, unless packets are to be relayed."""
        addresses, config = self.settings.devices, self.config
        if not config.has_peers or config.peer_links == "relay":
            return []
        if addresses and len(addresses) != self.settings.nodes:
            path = self.folder / self.settings.FILE
            raise InputError(f"{path}: devices: it has {len(addresses)} for {self.nodes} nodes")
        return addresses[: self.nodes] or super().peer_addresses()

    def admit(self, info: NodeInfo) -> None:
        """Refuse a device of another federation, and note its label counts."""
        classes = self.data.num_classes
        counts = info.labels if self.knows_labels else [info.examples, *[0] * (classes - 1)]
        if info.digest != self.settings.id or len(counts) != classes:
            raise FederationError(f"node {info.shard} has the folder of another federation")
        if info.metered and self.peer_addresses():
            raise FederationError(
                f"node {info.shard} has monthly-megabytes, which direct links would bypass; "
                "set peer-links=relay"
            )
        if info.least_nodes > (active := self.config.active(self.nodes - len(self.removed))):
            raise FederationError(
                f"node {info.shard} demands a sum over {info.least_nodes} nodes, "
                f"but a round has {active}"
            )
        self._admit_uplink(info)
        if info.program:
            self._admit_litert(info)
        self._counts[info.shard], self._spent[info.shard] = counts, info.epsilon

    def _admit_litert(self, info: NodeInfo) -> None:
        """Make the program, or refuse the device with the cause. A failure is not tried again."""
        try:
            if not self._lacks_program:
                _ = self.program
                return
        except InputError as error:
            self._lacks_program = str(error)
        remedy = f"it needs TensorFlow on node {info.shard}, so {programs.TO_INSTALL}"
        is_forced = self.config.runtime == "litert"
        raise FederationError(
            f"{self._lacks_program}; {'leave out runtime' if is_forced else remedy}"
        )

    def _admit_uplink(self, info: NodeInfo) -> None:
        try:
            own = parse_built_in(info.uplink) if info.uplink else None
        except InputError as error:
            raise FederationError(f"node {info.shard}: uplink: {one_line(str(error))}") from None
        shared = {
            "neighbours must share one codec": self.config.has_peers,
            "a secure sum needs one codec": self.config.secure_aggregation,
            "summable needs the factors of all nodes": own and Link(uplink=own).summable,
        }
        if own and own != parse(self.config.uplink):
            for reason in (reason for reason, holds in shared.items() if holds):
                raise FederationError(
                    f"node {info.shard} has an uplink of its own, but {reason}; "
                    "give the run that uplink, or take it out of the device's device.toml"
                )
        self._own_uplinks.pop(info.shard, None)
        self._own_uplinks |= {info.shard: own} if own else {}

    def link(self, nodes: int = 1) -> Link:
        """Return the link, which also learns the own codec of each device that joins later."""
        return replace(super().link(nodes), own_uplinks=self._own_uplinks)

    def training_samples(self, nodes: int) -> int:
        """Return the sum over the devices."""
        return int(self._counts.sum())

    def notes(self, nodes: int) -> list[str]:
        """Also say if the devices lack the test set that their own models would be scored on."""
        notes = super().notes(nodes)
        if self.config.strategy_class.aggregates:
            notes += [f"node {n} sends with {spell(c)}" for n, c in self._own_uplinks.items()]
        if self.config.pooled_range:
            notes.append("the scale is widened for readings far outside the federation's example")
        if number := self.config.start_version:
            notes.append(f"it goes on from version {number} of {self.config.name}")
            if self.config.dp_sgd and not self.trail.entry(number).is_private:
                notes.append(
                    f"privacy: version {number} was trained without, so ε does not cover it"
                )
        if earlier := max(self._spent.values(), default=0):
            notes.append(
                f"privacy: epsilon leaves out earlier runs, which spent up to ε={earlier:.3g}"
            )
        if self.scores_own_samples:
            notes.append(
                "each device scores its model on its own test samples; to give all of them the "
                f"whole test set, run thinwire federate with strategy={self.config.strategy}"
            )
        return notes

    @property
    def scores_own_samples(self) -> bool:
        """Whether each device has a model of its own, and lacks the test set to score it on."""
        return self.config.own_models and not self._prepared.own_models

    @contextmanager
    def federation_held(self) -> Iterator[None]:
        """Lock the federation against other runs."""
        (self.folder / STATE).mkdir(exist_ok=True)
        try:
            lock = FileLock(self.folder / STATE / "run.lock", timeout=5).acquire()
        except Timeout:
            raise InputError(f"federation: another run is using {self.folder}") from None
        with lock:
            yield
