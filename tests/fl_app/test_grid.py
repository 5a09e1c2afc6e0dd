import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from fl_app.grids.run_grid import MessageBytes, RunGrid
from tests.support import LocalGrid


def flowers_size(content):
    return sum(len(item.deflate()) for item in get_all_nested_objects(content).values())


def test_counts_what_flower_serializes_and_sets_evaluation_apart():
    request = RecordDict({"config": ConfigRecord({"payload": bytes(800)})})
    training = {"arrays": ArrayRecord([np.arange(100.0)])}
    answer = RecordDict({**training, "evaluation": MetricRecord({"correct": [1, 2, 3]})})
    local = LocalGrid(lambda message, context: Message(answer, reply_to=message), 1)
    grid = RunGrid(local)
    assert len(grid.send_and_receive([Message(request, local.get_node_ids()[0], "train")])) == 1
    count = grid.take_count()
    assert count.message_bytes == flowers_size(request) + flowers_size(RecordDict(training))
    assert count.message_bytes + count.eval_bytes == flowers_size(request) + flowers_size(answer)
    assert grid.take_count() == MessageBytes()


def test_a_wait_ends_at_the_timeout_with_those_that_replied():
    local = LocalGrid(lambda message, context: Message(RecordDict(), reply_to=message), 3)
    local.tamper = lambda shard, message, reply: reply if shard else None
    messages = [Message(RecordDict(), node, "train") for node in local.get_node_ids()]
    assert len(RunGrid(local).send_and_receive(messages, timeout=0.02)) == 2
