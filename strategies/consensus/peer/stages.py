"""A device's work in one stage of a round, however its packets travel."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from strategies.consensus.messages import Report, Stage, StageRequest
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.packets import ModelPackets, OutgoingPacket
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
    """Return a round's form of gradient exchange. `on` is four-stage at first, then two-stage."""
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
    """The packets that a stage has for the neighbours."""

    models: ModelPackets | None = None
    gradients: list[OutgoingPacket] = field(default_factory=list)

    def packets(self, held: Mapping[int, int]) -> list[OutgoingPacket]:
        """Return the packets for the shards that hold these versions."""
        models = self.models.for_versions(held) if self.models else []
        return models + [packet for packet in self.gradients if packet.receivers[0] in held]


class StageRunner:
    """Runs one stage on a device, and fills in its `report`."""

    def __init__(self, device: Device, learner: Learner, request: StageRequest) -> None:
        self.device = device
        self.learner = learner
        self.request = request
        self.report = Report()
        link = replace(device.rules.link, allowance=request.allowance)
        device.rules = replace(device.rules, link=link)

    def run(self, inbox: Iterable[tuple[int, bytes]]) -> StageOutput:
        """Take each sender's untrusted packet, and run the stage."""
        start = time.perf_counter()
        report = self.report
        for sender, packet in inbox:
            try:
                self.device.receive(sender, packet)
            except PayloadError as error:
                report.refused.append(sender)
                report.reasons.append(str(error))
        output = self._run()
        report.finished = self.device.finished
        report.seconds = time.perf_counter() - start - report.metrics.get("train-s", 0)
        return output

    def _run(self) -> StageOutput:
        device = self.device
        request = self.request
        if request.stage is Stage.TRAIN:
            return self._train()
        if request.stage is Stage.GRADIENTS:
            return StageOutput(None, self._gradients(max_age=0))
        if request.stage is not Stage.DESCEND:
            self.report.staleness = device.mix(request.round, request.neighbours) or 0
        if request.stage is Stage.MIX_AND_PUBLISH:
            return self._publish_untrained()
        device.descend(request.round, request.neighbours, smooth=request.gradients)
        self.report.metrics = self.learner.judge(device.model)
        if records.FINISHED in self.report.metrics:
            device.finish()
        return StageOutput()

    def _train(self) -> StageOutput:
        device = self.device
        request = self.request
        if device.finished or not device.peer_info.examples:
            return self._publish_untrained()
        start = device.start_of_training()
        trained, self.report.metrics = self.learner.train(start, request.round)
        try:
            device.apply_training(start, trained, request.round, public=bool(request.receivers))
        except PayloadError as error:
            self.report.problem = str(error)
            return StageOutput()
        gradients = self._gradients(max_age=1 + device.rules.max_lag) if request.gradients else []
        return StageOutput(self._models(), gradients)

    def _publish_untrained(self) -> StageOutput:
        if self.request.receivers:
            self.device.publish_untrained(self.request.round)
        return StageOutput(self._models())

    def _models(self) -> ModelPackets | None:
        if not self.request.receivers:
            return None
        packets = self.device.model_packets(self.request.round)
        public = packets.replica
        if public.steps:
            self.report.budget = self.device.rules.link.up.budget_of(
                len(public.steps[-1]), public.model
            )
            self.report.needed = public.steering.needed
        return packets

    def _gradients(self, max_age: int) -> list[OutgoingPacket]:
        number = self.request.round
        receivers = self.request.receivers if self.device.peer_info.examples else []
        return self.device.gradient_packets(
            number, receivers, lambda model: self.learner.gradient(model, number), max_age
        )
