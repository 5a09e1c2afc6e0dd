"""A grid that runs any ClientApp in this process, and counts the model bytes that it carries."""

import threading
from collections.abc import Iterable
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.server import Server, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy

from thinwire_link.common.flower_internals import act_as_server, make_message


class CountingGrid:
    """Counts each array and each `bytes` value in every message and reply, whoever put it there."""

    def __init__(self, app: Any, nodes: int, run_config: dict[str, Any]) -> None:
        act_as_server(1)
        self.app, self.bytes, self._lock = app, 0, threading.Lock()
        self.context = Context(1, 1, {}, RecordDict(), run_config)
        self._nodes = {
            10 + n: Context(1, 10 + n, config, RecordDict(), run_config)
            for n in range(nodes)
            for config in [{"partition-id": n, "num-partitions": nodes}]
        }

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: Any = None
    ) -> list[Message]:
        replies = []
        for message in sorted(messages, key=lambda m: m.metadata.dst_node_id):
            copy = make_message(message.metadata, RecordDict(dict(message.content)))
            with self._lock:
                replies.append(self.app(copy, self._nodes[message.metadata.dst_node_id]))
                self.bytes += _size(message) + _size(replies[-1])
        return replies


def older_server(grid: Any, strategy: Any) -> Server:
    """Return the server of Flower's older API, with a grid's nodes as its clients."""
    manager = SimpleClientManager()
    for node in grid.get_node_ids():
        manager.register(GridClientProxy(node, grid, 1))
    return Server(client_manager=manager, strategy=strategy)


def _size(message: Message) -> int:
    records = message.content.values() if message.has_content() else ()
    values = [getattr(value, "data", value) for record in records for value in record.values()]
    return sum(len(value) for value in values if isinstance(value, bytes))
