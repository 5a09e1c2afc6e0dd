"""A device's state on its own disk, so that it outlasts a restart of the device or of the run."""

import logging
from functools import cache
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fl_app import atomic
from fl_app.checkpoints import state_file
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.federation.folders import RESIDENT, RUN_KEY, STATE, DeviceFolder
from fl_app.grids import envelope
from thinwire_link.common.errors import InputError, describe
from thinwire_link.common.flower_internals import make_message
from thinwire_link.node.secure import TRANSIENT

KEPT_RUNS = 5
_RUN = "run"
_log = logging.getLogger("flwr")


def enveloped(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A client mod: it finds the run's state, and saves it after training.

    A message from Flower's own SuperLink is opened first, and its reply sealed.
    """
    sealed = envelope.key_of(message.content)
    if not (key := sealed or bytes.fromhex(str(context.node_config.get(RUN_KEY, "")))):
        return call_next(message, context)
    if key != run_key(context):
        context.state = _loaded(context, key)
    if sealed:
        message = make_message(message.metadata, envelope.opened(message.content))
    reply = call_next(message, context)
    is_training = message.metadata.message_type.startswith(MessageType.TRAIN)
    if is_training and not context.node_config.get(RESIDENT):  # That saves once it has replied.
        save(context)
    if sealed and reply.has_content():
        reply.content = envelope.sealed(reply.content)
    return reply


def run_key(context: Context) -> bytes:
    """Return the key of the run that the state belongs to."""
    key = context.state.get(_RUN, ConfigRecord()).get(_RUN)
    return key if isinstance(key, bytes) else b""


def _path(context: Context, key: bytes) -> Path | None:
    device = DeviceFolder.of(context.node_config)
    return device.folder / STATE / f"run-{key.hex()}.zip" if device else None


def _loaded(context: Context, key: bytes) -> RecordDict:
    if (path := _path(context, key)) and path.exists():
        try:
            with state_file.reading(path) as state:
                return RecordDict(dict(state))
        except InputError as error:
            _log.warning("Starting afresh: %s", error)
    return RecordDict({_RUN: ConfigRecord({_RUN: key})})


@cache
def _timer(share: float) -> CheckpointTimer:
    return CheckpointTimer(share)


def save(context: Context, *, regardless: bool = False) -> None:
    """Write the state if that is affordable. A full disk must not cost the round."""
    timer = _timer(float(context.run_config.get("checkpoint-share", 0.1)))
    path = _path(context, run_key(context))
    if not path or not (timer.is_due() or (regardless and timer.share)):
        return
    try:
        with timer.timing():
            path.parent.mkdir(exist_ok=True)
            lasting = {k: r for k, r in context.state.items() if not k.startswith(TRANSIENT)}
            with atomic.replacing(path) as draft:
                state_file.write(draft, lasting)
        by_age = sorted(path.parent.glob("run-*.zip"), key=lambda file: file.stat().st_mtime)
        for old in set(by_age[:-KEPT_RUNS]) - {path}:
            old.unlink()
    except OSError as error:
        _log.warning("The state was not saved: %s", describe(error))
