"""A Flower `Grid` for one machine: forked workers run the ClientApp, with no Ray or SuperLink."""

import copyreg
import faulthandler
import multiprocessing
import os
import pickle
import threading
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from flwr.app import Array, Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fl_app.grids.run_grid import PollingGrid
from thinwire_link.common.flower_internals import ErrorCode, set_metadata

FIRST_NODE_ID = 1000
# An array whose size has been counted holds views of its chunks, which pickle cannot write.
copyreg.pickle(Array, lambda array: (Array, (array.dtype, array.shape, array.stype, array.data)))


class LocalGrid(PollingGrid):
    """Simulates `nodes` nodes on `workers` processes, which it forks as it is made.

    Any free worker takes the next message, together with its node's state, so a worker holds
    nothing of any one node. A node's messages are answered one at a time, in their order.
    Messages and states cross pipes between these processes as pickles, and are never stored.

    Args:
        prepare_worker: Called in each new worker with its number, before its first message.
    """

    def __init__(
        self,
        app: ClientApp,
        run_id: int,
        run_config: UserConfig,
        *,
        nodes: int,
        workers: int,
        prepare_worker: Callable[[int], None] = lambda number: None,
    ) -> None:
        self._app, self._run_id, self._run_config, self._nodes = app, run_id, run_config, nodes
        self._states: dict[int, bytes] = {}
        self._waiting: deque[Message] = deque()
        self._busy: set[int] = set()
        self._replies: dict[str, Message] = {}
        self._change, self._replied = threading.Condition(), threading.Event()
        pipes: list[Connection] = []
        for number in range(workers):
            ours, theirs = multiprocessing.Pipe()
            pipes.append(ours)
            if not os.fork():
                try:
                    for pipe in pipes:
                        pipe.close()
                    faulthandler.enable(2)  # A crash in native code then shows in the run's log.
                    prepare_worker(number)
                    self._work(theirs)
                except EOFError:
                    pass
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            theirs.close()
        for pipe in pipes:  # Only now: a process with threads must not fork.
            threading.Thread(target=self._feed, args=(pipe,), daemon=True).start()

    def get_node_ids(self) -> Iterable[int]:
        """Return all nodes."""
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Queue messages for the workers."""
        messages = list(messages)
        for message in messages:  # An id must differ from those in a resumed run's checkpoint.
            set_metadata(message, message_id=uuid.uuid4().hex)
        with self._change:
            self._waiting.extend(messages)
            self._change.notify_all()
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that are there."""
        self._replied.clear()
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def pause(self, seconds: float) -> None:
        """Wait for the next reply, at most long enough to notice a request to stop."""
        self._replied.wait(max(seconds, 0.1))

    def _take(self) -> Message | None:
        for place, message in enumerate(self._waiting):
            if (node := message.metadata.dst_node_id) not in self._busy:
                self._busy.add(node)
                del self._waiting[place]
                return message
        return None

    def _feed(self, pipe: Connection) -> None:
        """Keep one worker busy. This is a thread of the server, which meanwhile aggregates."""
        while True:
            with self._change:
                message = self._change.wait_for(self._take)
            assert message
            node = message.metadata.dst_node_id
            try:
                pipe.send(message)
                pipe.send_bytes(self._states.get(node, b""))
                reply, self._states[node] = pipe.recv(), pipe.recv_bytes()
            except Exception as error:  # Flower's simulation has the same code for a dead worker.
                traceback.print_exc()
                reply = Message(Error(ErrorCode.UNKNOWN, repr(error)), reply_to=message)
            self._replies[message.metadata.message_id] = reply
            del message, reply
            self._replied.set()
            with self._change:
                self._busy.remove(node)
                self._change.notify_all()

    def _work(self, pipe: Connection) -> None:
        """Answer messages until the server's end of the pipe closes."""
        while True:
            message = pipe.recv()
            saved = pipe.recv_bytes()
            node = message.metadata.dst_node_id
            state = pickle.loads(saved) if saved else RecordDict()
            place = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self._nodes}
            context = Context(self._run_id, node, {**place}, state, self._run_config)
            pipe.send(self._app(message, context))
            pipe.send_bytes(pickle.dumps(context.state, pickle.HIGHEST_PROTOCOL))
