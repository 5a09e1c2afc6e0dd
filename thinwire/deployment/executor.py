"""Takes a SuperNode's messages as Flower's SuperExec would, but keeps one process for a run."""

import contextlib
import hashlib
import io
import logging
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Context, Message
from flwr.cli.install import install_from_fab
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fl_app.deployment import envelope
from fl_app.deployment.folders import RESIDENT, STATE, DeviceFolder
from thinwire.deployment import trainer
from thinwire_link.common import records
from thinwire_link.common.errors import describe

_POLL_SECONDS = 1.0
_HEARTBEAT_SECONDS = 10.0


class Executor:
    """The trainer outlives SuperNodes, and Flower's runs too if they are one resumed run."""

    def __init__(self, device: DeviceFolder) -> None:
        self._register = device
        self._trainer: _Trainer | None = None

    def serve(self, port: int, active: threading.Event, is_up: Callable[[], bool]) -> None:
        """Answer the messages of the SuperNode at `port`, until it ends or fails."""
        url = f"http://127.0.0.1:{port}"
        request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        with RuntimeHttpClient(url, verify=False) as client:
            while is_up():
                if not active.wait(_POLL_SECONDS):
                    continue
                active.clear()
                try:
                    if token := client.AcquireTask(request).token:
                        signer = [RuntimeTokenHttpInterceptor(token)]
                        with RuntimeHttpClient(url, interceptors=signer, verify=False) as task:
                            self._answer(task)
                except Exception as error:  # The SuperNode would wait for this reply forever.
                    logging.getLogger("flwr").warning("A message was lost: %s", describe(error))
                    return

    def _answer(self, client: RuntimeHttpClient) -> None:
        message, context, _, fab = pull_task_input(client)
        device = self._register
        context.node_config |= {"device": str(device.folder), "data": device.data, RESIDENT: True}
        try:
            resident = self._trainer_for(message, context, fab)
            reply = resident.answer(message, context, lambda: _beat(client))
        except (EOFError, OSError) as error:
            self.close()
            cause = "its trainer ended; the system may have ended it for lack of memory"
            ended = isinstance(error, EOFError | ConnectionError)
            reply = records.failure(cause if ended else describe(error), message)
        push_message(client, reply, context)
        push_task_output(client, None, SubStatus.COMPLETED, "")

    def _trainer_for(self, message: Message, context: Context, fab: Fab) -> "_Trainer":
        run = (envelope.key_of(message.content) or context.run_id, _code_of(fab))
        if self._trainer is None or self._trainer.run != run or not self._trainer.is_up():
            self.close()
            home = self._register.folder / STATE / "flwr"
            shutil.rmtree(home, ignore_errors=True)
            self._trainer = _Trainer(run, install_from_fab(fab.content, skip_prompt=True))
        return self._trainer

    def close(self) -> None:
        """End the trainer."""
        if self._trainer:
            self._trainer.close()
        self._trainer = None


def _beat(client: RuntimeHttpClient) -> None:
    """Tell the SuperNode that the work goes on. If it has gone, the reply is still awaited."""
    with contextlib.suppress(httpx.HTTPError):
        client.SendTaskHeartbeat(SendTaskHeartbeatRequest())


def _code_of(fab: Fab) -> str:
    """Return a hash of an app without its settings."""
    with zipfile.ZipFile(io.BytesIO(fab.content)) as archive:
        files = [
            (item.filename, item.CRC)
            for item in archive.infolist()
            if item.filename.endswith(".py")
        ]
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()


class _Trainer:
    """A process of `trainer.py`."""

    def __init__(self, run: Any, app: Path) -> None:
        self.run = run
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", trainer.__file__, str(theirs.fileno()), str(app)],
                pass_fds=[theirs.fileno()],
                cwd=app,
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())

    def is_up(self) -> bool:
        return self._process.poll() is None

    def answer(self, message: Message, context: Context, heartbeat: Callable[[], Any]) -> Message:
        self._pipe.send((TaskIdentity.task_id, message, context))
        while not self._pipe.poll(_HEARTBEAT_SECONDS):
            heartbeat()
        reply: Message = self._pipe.recv()
        return reply

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.wait()
