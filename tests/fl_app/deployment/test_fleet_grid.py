from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesResponse
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree

from fl_app.deployment import envelope
from fl_app.deployment.fleet_grid import FleetGrid
from thinwire_link.common import records

KEY = b"run-key!"
CONTENT = RecordDict({"link": ConfigRecord({"f": b"frame"}), "metrics": MetricRecord({"n": 3})})


class SuperLink:
    """Stands in for Flower's grid and its client. Node n answers with `contents[n]`."""

    node, run = Node(node_id=1), SimpleNamespace(run_id=1)

    def __init__(self, contents):
        self.contents, self.objects, self.replies, self.released = contents, {}, [], 0
        self._runtime_client, self.online = self, list(contents)

    def get_node_ids(self):
        return self.online

    def push_messages(self, messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = message.object_id
            reply = Message(self.contents[message.metadata.dst_node_id], reply_to=message)
            self.objects |= {key: o.deflate() for key, o in get_all_nested_objects(reply).items()}
            self.replies.append(reply)
        return [message.metadata.message_id for message in messages]

    def PullMessages(self, request):
        replies, self.replies = self.replies, []
        return PullAppMessagesResponse(
            messages_list=[message_to_proto(remove_content_from_message(r)) for r in replies],
            message_object_trees=map(get_object_tree, replies),
        )

    def PullObject(self, request):
        data = self.objects[request.object_id]
        return PullObjectResponse(
            object_found=True, object_available=bool(data), object_content=data
        )

    def ConfirmMessageReceived(self, request):
        self.released += 1


def exchange(other):
    link = SuperLink({5: envelope.sealed(CONTENT), 6: other})
    grid = FleetGrid(link, KEY, timeout=60)
    return link, grid, grid.push_messages([Message(CONTENT, node, "train") for node in (5, 6)])


def by_node(grid, ids):
    return {reply.metadata.src_node_id: reply for reply in grid.collect(ids, timeout=5)}


def test_an_envelope_has_one_record_beside_the_arrays():
    content = RecordDict({**CONTENT, "arrays": records.to_record({"w": np.ones(2)})})
    sealed = envelope.sealed(content, KEY)
    assert (list(sealed), envelope.key_of(sealed)) == (["tw", "arrays"], KEY)
    assert envelope.opened(sealed) == content
    assert envelope.key_of(content) == b""


@pytest.mark.parametrize(("kind", "life"), [("query", 310), ("train", 30), ("query.direct", 30)])
def test_only_a_greeting_outlives_the_deadline_of_a_round(kind, life):
    link = SuperLink({5: CONTENT})
    FleetGrid(link, KEY, timeout=20, join_timeout=300).push_messages([Message(CONTENT, 5, kind)])
    assert link.replies[0].metadata.ttl == pytest.approx(life, abs=5)


def test_a_reply_that_is_half_there_holds_up_no_other():
    link, grid, ids = exchange(other := envelope.sealed(RecordDict({"x": ConfigRecord()})))
    part, link.objects[other["tw"].object_id] = link.objects[other["tw"].object_id], b""
    [reply] = grid.collect(ids, timeout=0.1)
    assert (reply.metadata.src_node_id, reply.content) == (5, CONTENT)
    link.objects[other["tw"].object_id] = part
    assert list(grid.collect(ids[1:], timeout=5)[0].content) == ["x"]
    assert link.released == 2


def test_a_node_that_dies_in_its_upload_is_not_awaited():
    link, grid, ids = exchange(other := envelope.sealed(RecordDict({"x": ConfigRecord()})))
    link.objects[other["tw"].object_id], link.online = b"", [5]
    assert by_node(grid, ids)[6].error.code in records.UNANSWERED


@pytest.mark.parametrize(
    ("body", "garbled", "cause"),
    [
        (bytes(5000), False, "its reply has more than 4000 bytes"),
        (b"\xff\xff", False, "its records cannot be read"),
        (b"", True, "its reply cannot be read"),
    ],
)
def test_an_oversized_or_corrupt_reply_is_rejected_alone(body, garbled, cause):
    link, grid, ids = exchange(other := RecordDict({"tw": ConfigRecord({"b": body})}))
    grid.max_reply = 4000
    if garbled:
        link.objects[other["tw"].object_id] = b"nonsense"
    good, bad = map(by_node(grid, ids).get, (5, 6))
    assert good.content == CONTENT
    assert bad.error.code == records.REJECTED
    assert cause in bad.error.reason
