"""The node's end of a compressed link."""

import time
from typing import cast

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.app.message.message import make_message
from flwr.clientapp.typing import ClientAppCallable

from strategies import records
from strategies.compression import frames
from strategies.compression.broadcast import follow
from strategies.compression.feedback import Residual
from strategies.compression.link import Link
from strategies.errors import PayloadError

SHARED_MODEL = "link.model"
RESIDUAL = "link.residual"
_NUMBERS = "link.numbers"


class CompressionMod:
    """A Flower client mod: the app behind it sees plain arrays, and frames cross the link.

    `initial` is the model as the node builds it from the seed. All that the node remembers is in
    `context.state`: the shared model, its version and the uplink's residual.
    """

    def __init__(self, link: Link, initial: records.Weights) -> None:
        self.link = link
        self.initial = initial

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if frames.LINK not in message.content:
            return call_next(message, context)
        start = time.perf_counter()
        state = context.state
        try:
            frame = frames.DownFrame.from_bytes(frames.frame_of(message.content))
            shared = self._catch_up(frame, state)
        except PayloadError as error:
            return Message(Error(frames.OUT_OF_STEP, str(error)), reply_to=message)
        content = frames.with_model(message.content, records.to_record(shared))
        seconds = time.perf_counter() - start

        reply = call_next(make_message(message.metadata, content), context)
        if reply.has_error():
            return reply

        start = time.perf_counter()
        shard = int(context.node_config.get("partition-id", context.node_id % 2**62))
        try:
            trained = records.screened(reply.content.array_records.get(records.ARRAYS), shared)
            payload = self._send(
                trained, shared, state, self.link.up_seed(frame.server_round, shard)
            )
        except PayloadError as error:
            return records.rejection(error, message)
        answer = frames.UpFrame(frame.server_round, shard, payload).to_bytes()
        seconds += time.perf_counter() - start
        reply.content = frames.with_frame(reply.content, answer, seconds)
        return reply

    def _catch_up(self, frame: frames.DownFrame, state: RecordDict) -> records.Weights:
        model, version = self.initial, 0
        if SHARED_MODEL in state:
            model = records.from_record(state.array_records[SHARED_MODEL])
            version = int(_number(state, "version"))
        model = follow(self.link, frame, model, version)
        state[SHARED_MODEL] = records.to_record(model)
        _numbers(state)["version"] = frame.version
        return model

    def _send(
        self, trained: records.Weights, shared: records.Weights, state: RecordDict, seed: int
    ) -> bytes:
        residual = Residual()
        if RESIDUAL in state:
            owed = state.array_records[RESIDUAL].to_numpy_ndarrays()
            residual = Residual(owed, _number(state, "weight"))
        payload, residual = self.link.up.send(trained, shared, residual, seed)
        if residual.owed:
            state[RESIDUAL] = ArrayRecord(residual.owed)
            _numbers(state)["weight"] = residual.weight
        return payload


def _numbers(state: RecordDict) -> MetricRecord:
    if _NUMBERS not in state:
        state[_NUMBERS] = MetricRecord()
    return state.metric_records[_NUMBERS]


def _number(state: RecordDict, key: str) -> float:
    return cast(float, _numbers(state)[key])
