"""The process that holds one run's ClientApp, with its model and its state, between messages.

    python trainer.py DESCRIPTOR APP_FOLDER

It imports nothing of thinwire itself, so that an app which brings its code finds that first. Its
pipe leads to the process that started it, on the same machine.
"""

import os
import queue
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.clientapp.client_app import LoadClientAppError
from flwr.common.config import get_project_config
from flwr.common.constant import ErrorCode
from flwr.supercore.object_ref import load_app
from flwr.supercore.task_identity import TaskIdentity


def _listen(pipe: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    """End the process with its parent, even in the middle of training."""
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(0)


def main(pipe: Connection, folder: Path) -> None:
    """Answer messages for as long as the pipe is open."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    app, state = None, RecordDict()
    while True:
        task, message, context = inbox.get()
        TaskIdentity.task_id, TaskIdentity.run_id = task, context.run_id
        TaskIdentity.node_id, context.state = context.node_id, state
        try:
            if app is None:
                name = get_project_config(folder)["tool"]["flwr"]["app"]["components"]["clientapp"]
                app = load_app(name, LoadClientAppError, folder)
            reply, state = app(message, context), context.state
        except Exception as error:
            cause = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error).__name__}: {error}")
            reply = Message(cause, reply_to=message)
        pipe.send(reply)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
