"""A device's experiment. Its samples come from its folder, or from a file of its own."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from clients.client import ShardClient
from clients.data import Dataset
from clients.data.brought import load_like
from clients.data.scaling import Scaling
from clients.data.source import History
from clients.shards.local_data import LocalData
from fl_app import migration
from fl_app.config import Config
from fl_app.experiment import DealtExperiment
from fl_app.federation import replay
from fl_app.federation.allowance import frame_bytes
from fl_app.federation.folders import DeviceFolder, DeviceSettings
from fl_app.federation.parcel import Parcel
from fl_app.shelf import SHARED, TASK, Shelf
from strategies.registry import NodeInfo
from strategies.text_file import read_json
from thinwire_link import Link
from thinwire_link.codecs.catalog import parse_built_in
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader

LOST_VERSION = "has lost the version to go on from; the next run brings it"


class DeviceExperiment(DealtExperiment):
    """One device's part of a run on a federation. `shelf` has the versions of the run's model."""

    def __init__(self, config: Config, device: DeviceFolder, nodes: int = 0) -> None:
        self.config = config
        self.device = device
        self.settings = settings = DeviceSettings.read(device.folder)
        if not 0 <= settings.shard < settings.nodes:
            raise InputError(f"{device.folder / settings.FILE}: shard: it must be below nodes")
        self.shelf = Shelf(device.folder, config.name)
        self._received = Parcel.read(device.files)
        self._nodes = max(nodes, settings.nodes)  # Devices may have been added since.
        is_private = bool(config.dp_sgd)
        if config.example:
            local_data = LocalData.of_own(self._own_data(self._example(), is_private=is_private))
        else:
            local_data = LocalData.read(device.folder, migration.description)
            if device.own_data:
                own = self._own_data(local_data.data, is_private=is_private)
                local_data = local_data.with_own(own)
            local_data = replace(local_data, data=self._received.described(local_data.data))
        self.has_public_test_set = local_data.whole_test_set
        plan = local_data.plan(settings.shard, self._nodes, is_private=is_private)
        super().__init__(config, local_data.data, plan)

    def _example(self) -> Dataset:
        """Return the description of a model that has an example of its own, without samples."""
        if self._received.description:
            return Dataset.without_samples(json.loads(self._received.description))
        path = self.shelf.folder(self.config.start_version) / TASK
        if not path.exists():
            raise self._lacking()
        return Dataset.without_samples(read_json(path))

    def _lacking(self) -> InputError:
        return InputError(f"model: device {self.settings.shard} {LOST_VERSION}")

    def _own_data(self, like: Dataset, *, is_private: bool) -> Dataset:
        trained = [version.trained_until for version in self.shelf.versions()]
        try:
            return load_like(
                self.device.own_data,
                like,
                is_private=is_private,
                history=History.parse(self.config.history),
                trained_until=max(filter(None, trained), default=None),
            )
        except InputError:
            if not self.config.is_discreet:
                raise
            cause = "thinwire device --check says why"  # The error may quote a cell.
            raise InputError(
                f"data: device {self.settings.shard} cannot read it; {cause}"
            ) from None

    def own_data_as(self, description: Mapping[str, Any]) -> Dataset:
        """Return the device's log as another model reads it."""
        return self._own_data(Dataset.without_samples(description), is_private=False)

    def judging_client(self) -> ShardClient:
        """Return a client whose test samples are the device's own. What it measures stays here."""
        shard = self.settings.shard
        if not (self.device.own_data and (self.config.dp_sgd or self.has_public_test_set)):
            return self.client(self._nodes, shard)
        own = LocalData.of_own(self._own_data(self.data, is_private=False))
        plan = own.plan(shard, self._nodes)
        return ShardClient(self.learner, own.data, plan, shard, seed=self.config.seed)

    @cached_property
    def recipe(self) -> str:
        """A hash of all that decides the model's answers, but for its weights."""
        described = self.data.description()
        parts = [described[key] for key in ("task", "scaling", "columns")]
        text = json.dumps([parts, self.model_name, self.learner.outline, self.config.loss])
        return hashlib.sha256(text.encode() + self._received.network).hexdigest()[:16]

    def _stored_weights(self, fresh: Weights) -> Weights:
        """Read the version, or catch up with it from the one that the parcel names."""
        reader = Reader(self._received.steps)
        try:
            held = reader.varint() if self._received.steps else self.config.start_version
            weights = replay.read_weights(self.shelf.folder(held) / SHARED) if held else fresh
            return (
                replay.followed(weights, bytes(reader.rest())) if self._received.steps else weights
            )
        except (OSError, PayloadError):
            raise self._lacking() from None

    def link(self, nodes: int = 1) -> Link:
        """Return the link, with the device's own codec if it has one."""
        link = replace(super().link(nodes), allowance=self._allowance(nodes))
        own = self.settings.uplink
        return link.with_uplink(parse_built_in(own)) if own and not link.secure else link

    def _allowance(self, nodes: int) -> int:
        rounds = self.config.synchronous_rounds(self.config.nominal_active(nodes))
        return frame_bytes(self.device.folder, self.settings.monthly_megabytes, rounds)

    @property
    def scaling(self) -> Scaling:
        """The scaling of the whole federation."""
        return self.data.scaling

    def node_info(self, number: int, nodes: int) -> NodeInfo:
        """Also name the federation, what the owner has set, and any label counts."""
        settings = self.settings
        if number != settings.shard or nodes < settings.nodes:
            own = f"shard {settings.shard} of {settings.nodes}"
            raise InputError(f"its folder is {own}, not {number} of {nodes}")
        if self.config.start_version:
            _ = self.learner  # A device that has lost the version says so now.
        labels = self.plan(nodes).shards[number].labels
        counts = np.bincount(labels, minlength=self.data.num_classes).tolist()
        extra = {
            "digest": settings.id,
            "labels": [] if self.config.is_discreet else counts,
            "uplink": settings.uplink or "",
            "least_nodes": settings.least_nodes,
            "metered": bool(settings.monthly_megabytes),
            "allowance": self._allowance(nodes),
            "newest_version": self.shelf.orders().newest,
        }
        return super().node_info(number, nodes).model_copy(update=extra)
