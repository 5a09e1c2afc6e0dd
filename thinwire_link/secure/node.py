"""What `CompressionMod` does in a secure round. Between stages, all is in `context.state`."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader
from thinwire_link.link import Link
from thinwire_link.protocol import node_state
from thinwire_link.secure import Stage
from thinwire_link.secure.participant import Participant
from thinwire_link.secure.vectors import Grid, Parts, can_be_summed

_SECRETS, _CHANGE, _ROUND = "secure.secrets", "secure.change", "secure.round"
TRANSIENT = (_SECRETS, _CHANGE, _ROUND)
"""These records of the state must not be saved, or a stage could be answered twice."""


def begin(link: Link, model: Weights, base: Weights, number: int, context: Context) -> bytes:
    """Keep the change from `base` for the round's later stages, and return fresh public keys."""
    if not can_be_summed(link.uplink):
        raise InputError("secure aggregation needs the uplink summable or none")
    change = dict(zip(link.up.coded(base), link.up.difference(model, base), strict=True))
    for name in (name for name in base if name not in change and name not in link.frozen):
        wide = np.float64 if base[name].dtype.kind == "f" else np.int64
        change[name] = np.asarray(model[name].astype(wide) - base[name].astype(wide))
    participant, state = Participant(), context.state
    state[_CHANGE], state[_ROUND] = records.to_record(change), MetricRecord({_ROUND: number})
    state[_SECRETS] = ConfigRecord(asdict(participant))
    return participant.public_keys()


def answer(link: Link, stage: int, request: bytes, state: RecordDict) -> bytes:
    """Return the reply to a later stage. After a `PayloadError`, the node is out of the round."""
    fields: dict[str, Any] = dict(state.pop(_SECRETS, {}))
    if not fields or stage not in (Stage.SHARE, Stage.MASK, Stage.UNMASK):
        raise PayloadError("the node has no part in this secure sum; it may have restarted")
    participant, reader = Participant(**fields), Reader(request)
    if stage == Stage.UNMASK:
        return participant.unmask(reader)
    if stage == Stage.SHARE:
        reply = participant.share(reader)
    else:
        reply = _masked(link, participant, reader, state)
    state[_SECRETS] = ConfigRecord(asdict(participant))
    return reply


def _masked(link: Link, participant: Participant, reader: Reader, state: RecordDict) -> bytes:
    """Mask the update with its residual. What rounding and projection drop is the next residual."""
    shared, number = (
        node_state.replica(state),
        records.part(state, _ROUND, MetricRecord).get(_ROUND),
    )
    if shared is None or not isinstance(number, int):
        raise PayloadError("the stage mask of the secure sum is out of turn")
    whole = records.views(records.part(state, _CHANGE, ArrayRecord))
    del state[_CHANGE], state[_ROUND]
    grid = Grid.read(reader, parts := Parts(link, shared, number))
    examples, coded = reader.varint(grid.examples) or 1, link.up.coded(shared.model)
    feedback, change = node_state.feedback(state), [whole[name] for name in coded]
    wanted, mode = change, "on" if link.up.is_identity else link.error_feedback
    if mode == "auto":
        feedback, change = feedback.damped(wanted)
    z = feedback.compensated(change)
    vector = grid.vector(parts.of(whole | dict(zip(coded, z, strict=True))), examples)
    masked = participant.mask(reader, vector)
    if mode not in ("off", 0):
        decoded = parts.change(grid.mean(vector, examples)[0])
        sent = [decoded[name].astype(whole[name].dtype) for name in coded]
        damper = feedback.damper.after_sending(wanted, sent)
        node_state.keep_feedback(
            state, replace(feedback.after(change, z, sent, mode), damper=damper)
        )
    return grid.write_vector(masked)
