"""A device's work in one stage of a round, however its packets travel."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from strategies.consensus.messages import Orders, Stage
from strategies.consensus.peer.device import Device, Offer, Parcel
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights

_FIRST_TWO_STAGE_ROUND = 4


class Learner(Protocol):
    """What a device can do with its own data."""

    def train(self, model: Weights, server_round: int) -> tuple[Weights, dict[str, Any]]:
        """Return the trained model, and metrics with `num-examples`."""

    def gradient(self, model: Weights, server_round: int) -> Weights:
        """Return the gradient of its loss, for the arrays that are trained."""

    def judge(self, model: Weights) -> dict[str, Any]:
        """Return metrics with `finished` if the model is at the target, and otherwise none."""


def form_of(gradient_exchange: str, server_round: int) -> str:
    """Return what `on` means in a round."""
    if gradient_exchange != "on":
        return gradient_exchange
    return "four-stage" if server_round < _FIRST_TWO_STAGE_ROUND else "two-stage"


def stages_of(form: str) -> tuple[Stage, ...]:
    """Return the stages of a round. Each takes the packets that the one before has sent."""
    if form == "four-stage":
        return Stage.TRAIN, Stage.MIX_AND_PUBLISH, Stage.GRADIENTS, Stage.DESCEND
    return Stage.TRAIN, Stage.MIX


@dataclass(frozen=True)
class StageOutput:
    """What a stage has for the neighbours."""

    offer: Offer | None = None
    gradients: list[Parcel] = field(default_factory=list)

    def parcels(self, held: Mapping[int, int]) -> list[Parcel]:
        """Return the packets for the shards that hold these versions."""
        models = self.offer.parcels(held) if self.offer else []
        return models + [parcel for parcel in self.gradients if parcel.receivers[0] in held]


class Work:
    """One stage. What there is to say of it stays in the attributes."""

    def __init__(self, device: Device, learner: Learner, orders: Orders) -> None:
        self.device, self.learner, self.orders = device, learner, orders
        self.metrics: dict[str, Any] = {}
        self.refusals: dict[int, str] = {}
        """Why the packets of some senders could not be used."""
        self.staleness: int | None = None
        self.problem = ""
        """Why its own training was unusable."""
        self._start = time.perf_counter()

    @property
    def coding_seconds(self) -> float:
        """The time so far, without that of training."""
        return float(time.perf_counter() - self._start - self.metrics.get("train-s", 0))

    def do(self, inbox: Iterable[tuple[int, bytes]]) -> StageOutput:
        """Take each sender's untrusted packet, and do the stage."""
        device, orders = self.device, self.orders
        for sender, packet in inbox:
            try:
                device.receive(sender, packet)
            except PayloadError as error:
                self.refusals[sender] = str(error)
        if orders.stage is Stage.TRAIN:
            return self._train()
        if orders.stage is Stage.GRADIENTS:
            return StageOutput(None, self._gradients(max_age=0))
        if orders.stage is not Stage.DESCEND:
            self.staleness = device.mix(orders.round, orders.hears)
        if orders.stage is Stage.MIX_AND_PUBLISH:
            return self._announced()
        device.descend(orders.round, orders.hears, smooth=orders.gradients)
        self.metrics = self.learner.judge(device.model)
        if records.FINISHED in self.metrics:
            device.finish()
        return StageOutput()

    def _train(self) -> StageOutput:
        device, orders = self.device, self.orders
        if device.finished or not device.peer_info.examples:
            return self._announced()
        start = device.start_of_training()
        trained, self.metrics = self.learner.train(start, orders.round)
        try:
            device.adopt(start, trained, orders.round, publish=bool(orders.listeners))
        except PayloadError as error:
            self.problem = str(error)
            return StageOutput()
        gradients = self._gradients(max_age=1 + device.rules.max_lag) if orders.gradients else []
        return StageOutput(self._offer(), gradients)

    def _announced(self) -> StageOutput:
        if self.orders.listeners:
            self.device.announce(self.orders.round)
        return StageOutput(self._offer())

    def _offer(self) -> Offer | None:
        return self.device.offer(self.orders.round) if self.orders.listeners else None

    def _gradients(self, max_age: int) -> list[Parcel]:
        device, number = self.device, self.orders.round
        listeners = self.orders.listeners if device.peer_info.examples else []
        return device.gradient_parcels(
            number, listeners, lambda model: self.learner.gradient(model, number), max_age
        )
