"""The parts of Flower that are not in its public API. They are why its version is pinned.

Only this module imports them.
"""

from typing import cast

from flwr.app import Message, RecordDict
from flwr.app.message.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.compat.common.recorddict_compat import (
    arrayrecord_to_parameters,
    parameters_to_arrayrecord,
)
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
from flwr.supercore.exit import add_exit_handler
from flwr.supercore.inflatable.inflatable_object import InflatableObject, no_object_id_recompute
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ErrorCode",
    "add_exit_handler",
    "arrayrecord_to_parameters",
    "make_message",
    "no_object_id_recompute",
    "parameters_to_arrayrecord",
    "trim_mean",
]


def serialized(content: RecordDict) -> bytes:
    """Return records in Flower's protobuf form."""
    return bytes(recorddict_to_proto(content).SerializeToString())


def deserialized(data: object) -> RecordDict:
    """Return the records that `serialized` wrote."""
    return recorddict_from_proto(ProtoRecordDict.FromString(cast(bytes, data)))


def serialized_size(item: InflatableObject) -> int:
    """Return the length of `item` and all within it, as Flower serializes them for the wire."""
    children = item.children or {}
    return len(item.deflate()) + sum(serialized_size(child) for child in children.values())


def is_deployment(grid: object) -> bool:
    """Whether a grid is that of a `flower-superlink` with real SuperNodes."""
    from flwr.superlink.grid import HttpGrid  # Nodes need none of what this imports.

    return isinstance(grid, HttpGrid)


def set_metadata(message: Message, **fields: str | int) -> None:
    """Change fields of a message's metadata that only a grid may set, such as `message_id`."""
    vars(message.metadata).update({f"_{name}": value for name, value in fields.items()})


def act_as_server(run_id: int) -> None:
    """Let this process create messages, as the server of a run that no SuperLink has started."""
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
