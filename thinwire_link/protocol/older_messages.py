"""Carries a link's records in the messages of Flower's older API, which hold only its own fields.

The frame is the only tensor of `parameters`. The notes beside it, and the code of an error
that the server can repair, are entries of `config` or `metrics` whose keys start with `thinwire.`.
"""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Parameters

from thinwire_link.common import records
from thinwire_link.common.flower_internals import (
    arrayrecord_to_parameters,
    make_message,
    parameters_to_arrayrecord,
)
from thinwire_link.protocol import frames

TENSOR_TYPE = "thinwire"
_PREFIX = "thinwire."
_CODE = f"{_PREFIX}code"
_REASON = f"{_PREFIX}reason"


def to_fields(content: RecordDict) -> tuple[Parameters, dict[str, Any]]:
    """Return the frame in `content` as parameters, and its notes."""
    scalars = {_PREFIX + key: value for key, value in frames.notes(content).items()}
    return Parameters([frames.frame_of(content)], TENSOR_TYPE), scalars


def from_fields(parameters: Parameters, scalars: Mapping[str, Any]) -> RecordDict:
    """Return the records that `to_fields` took apart."""
    content = frames.with_frame(RecordDict(), b"".join(parameters.tensors))
    for key, value in scalars.items():
        if key.startswith(_PREFIX):
            frames.add_note(content, key.removeprefix(_PREFIX), value)
    return content


def own_scalars(scalars: Mapping[str, Any]) -> dict[str, Any]:
    """Return the app's own entries of a `config` or of `metrics`."""
    return {key: value for key, value in scalars.items() if not key.startswith(_PREFIX)}


def error_in(metrics: Mapping[str, Any]) -> Error | None:
    """Return the error that a node's mod has put among the metrics."""
    code = metrics.get(_CODE)
    return Error(code, str(metrics.get(_REASON))) if isinstance(code, int) else None


def kind_of(content: RecordDict) -> str | None:
    """Return `fit` or `evaluate` for a message of the older API that has a frame."""
    for kind in ("fit", "evaluate"):
        arrays = records.part(content, model_key(kind), ArrayRecord).values()
        if any(array.stype == TENSOR_TYPE for array in arrays):
            return kind
    return None


def model_key(kind: str) -> str:
    """Return the key of the model in such a message."""
    return f"{kind}ins.parameters"


def as_request(kind: str, message: Message) -> Message:
    """Return such a message with its frame where the Message API has it."""
    content = RecordDict(dict(message.content))
    parameters = arrayrecord_to_parameters(content.array_records[model_key(kind)], True)
    del content[model_key(kind)]
    scalars = dict(content.config_records[f"{kind}ins.config"])
    content.update(from_fields(parameters, scalars))
    content[f"{kind}ins.config"] = ConfigRecord(own_scalars(scalars))
    return make_message(message.metadata, content)


def as_result(kind: str, reply: Message, request: Message) -> Message:
    """Return a reply with a frame, or an error, as a result of the older API."""
    result = RecordDict({} if kind == "fit" else {"evaluateres.loss": MetricRecord({"loss": 0.0})})
    result[f"{kind}res.num_examples"] = MetricRecord({"num_examples": 0})
    result[f"{kind}res.status"] = ConfigRecord({"code": 0, "message": ""})
    if reply.has_error():
        parameters = Parameters([], TENSOR_TYPE)
        scalars: dict[str, Any] = {_CODE: reply.error.code, _REASON: reply.error.reason or ""}
    elif frames.LINK in reply.content:
        parameters, scalars = to_fields(reply.content)
        result.update(frames.with_model(reply.content, ArrayRecord(), key=f"{kind}res.parameters"))
    else:
        return reply
    own: Any = result.get(f"{kind}res.metrics", {})
    result[f"{kind}res.parameters"] = parameters_to_arrayrecord(parameters, True)
    result[f"{kind}res.metrics"] = ConfigRecord({**own, **scalars})
    return Message(result, reply_to=request)
