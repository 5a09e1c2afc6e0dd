"""The loop of a device's trainer, which holds one run's ClientApp, model and state in memory."""

import contextlib
import json
import logging
import os
import queue
import socket
import threading
from typing import BinaryIO

from flwr.app import Context, Message, MessageType, RecordDict

from fl_app import client_app
from fl_app.client import device_state
from fl_app.client.worker import worker_for
from fl_app.federation import pipe
from fl_app.federation.folders import RESIDENT, RUN_KEY
from fl_app.grids import packing
from fl_app.grids.stream_grid import FIRST_NODE_ID
from thinwire_link.common.flower_internals import act_as_server

_QUIET_SECONDS = 2.0
"""After so long without a request, what was too costly to save in each round is saved."""
_Item = tuple[int, bytes, bytes]


def main(descriptor: int) -> None:
    """Answer the requests on a socket, until the run ends or the device's process does."""
    channel = socket.socket(fileno=descriptor)
    inbox: queue.SimpleQueue[_Item] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel.makefile("rb"), inbox), daemon=True).start()
    act_as_server(run_id=1)
    context, has_news = _context(inbox.get()[1], RecordDict()), False
    with contextlib.suppress(Exception):  # The first request meets the error again, and reports it.
        _ = worker_for(context).mod
    while True:
        try:
            number, head, body = inbox.get(timeout=_QUIET_SECONDS if has_news else None)
        except queue.Empty:
            has_news = False
            device_state.save(context, regardless=True)
            continue
        if number == pipe.FINISH:
            break
        if number == pipe.SETTINGS:
            context = _context(head, context.state)
            continue
        kind, content = packing.unpack(head, body)
        request = Message(content, context.node_id, kind)
        has_news = has_news or kind.startswith(MessageType.TRAIN)
        head, body = packing.pack_reply(client_app.app(request, context))
        channel.sendall(pipe.HEADER.pack(number, len(head), len(body)) + head)
        channel.sendall(body)
        del head, body, content, request
        if kind.startswith(MessageType.TRAIN):
            device_state.save(context)
    from fl_app.client import direct_node

    direct_node.close()
    if has_news:
        device_state.save(context, regardless=True)
    logging.shutdown()
    os._exit(0)


def _listen(channel: BinaryIO, inbox: queue.SimpleQueue[_Item]) -> None:
    """End the process with its parent, even in the middle of training."""
    try:
        while True:
            number, head, body = pipe.HEADER.unpack(channel.read(pipe.HEADER.size))
            inbox.put((number, channel.read(head), channel.read(body)))
    finally:
        os._exit(0)


def _context(head: bytes, state: RecordDict) -> Context:
    start = json.loads(head)
    node = start["node"] | {"num-partitions": start["nodes"], RUN_KEY: start["key"], RESIDENT: True}
    return Context(1, FIRST_NODE_ID + node["partition-id"], node, state, start["settings"])
