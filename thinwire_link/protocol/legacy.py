"""Carries a link's records in the messages of Flower's older API, which hold only its own fields.

The frame is the only tensor of `parameters`. What is stated beside it, and the code of an error
that the server can repair, are entries of `config` or `metrics` whose keys start with `thinwire.`.
"""

from collections.abc import Callable, Mapping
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
_CODE, _REASON = f"{_PREFIX}code", f"{_PREFIX}reason"


def to_fields(content: RecordDict) -> tuple[Parameters, dict[str, Any]]:
    """Return the frame in `content` as parameters, and what is stated beside it."""
    stated = content.config_records[frames.LINK].items()
    scalars = {_PREFIX + key: value for key, value in stated if not isinstance(value, bytes)}
    return Parameters([frames.frame_of(content)], TENSOR_TYPE), scalars


def from_fields(parameters: Parameters, scalars: Mapping[str, Any]) -> RecordDict:
    """Return the records that `to_fields` took apart."""
    content = frames.with_frame(RecordDict(), b"".join(parameters.tensors))
    for key, value in scalars.items():
        if key.startswith(_PREFIX):
            frames.state(content, key.removeprefix(_PREFIX), value)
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
        arrays = records.part(content, f"{kind}ins.parameters", ArrayRecord).values()
        if any(array.stype == TENSOR_TYPE for array in arrays):
            return kind
    return None


def answer(kind: str, message: Message, mod: Callable[[Message, str], Message]) -> Message:
    """Answer such a message by `mod`, which takes one of the Message API and the model's key."""
    content, key, config = (
        RecordDict(dict(message.content)),
        f"{kind}ins.parameters",
        f"{kind}ins.config",
    )
    parameters = arrayrecord_to_parameters(records.part(content, key, ArrayRecord), True)
    scalars = dict(content.config_records[config])
    del content[key]
    content.update(from_fields(parameters, scalars))
    content[config] = ConfigRecord(own_scalars(scalars))
    reply = mod(make_message(message.metadata, content), key)
    found, parameters = RecordDict(), Parameters([], TENSOR_TYPE)
    if reply.has_error():
        scalars = {_CODE: reply.error.code, _REASON: reply.error.reason or ""}
    elif frames.LINK in reply.content:
        found, (parameters, scalars) = reply.content, to_fields(reply.content)
    else:
        return reply
    own: Any = found.get(f"{kind}res.metrics", {})
    result = RecordDict(
        {
            f"{kind}res.loss": MetricRecord({"loss": 0.0}),
            f"{kind}res.num_examples": MetricRecord({"num_examples": 0}),
            f"{kind}res.status": ConfigRecord({"code": 0, "message": ""}),
            **{
                name: record
                for name, record in found.items()
                if name not in (frames.LINK, frames.LARGE)
            },
            f"{kind}res.parameters": parameters_to_arrayrecord(parameters, True),
            f"{kind}res.metrics": ConfigRecord({**own, **scalars}),
        }
    )
    if kind == "fit":
        del result["fitres.loss"]
    return Message(result, reply_to=message)
