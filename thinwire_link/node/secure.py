"""A node's part in a secure round. Between its stages, all is in `context.state`."""

from dataclasses import asdict

import numpy as np
from flwr.app import MetricRecord, RecordDict

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader
from thinwire_link.node.link import PREFIX, NodeLink
from thinwire_link.protocol import frames
from thinwire_link.secure import Stage
from thinwire_link.secure.participant import Participant
from thinwire_link.secure.vectors import Parts, Scales, can_be_summed

_SECRETS = "secure.secrets"
_UPDATE = "secure.update"
_MOST_IMBALANCE = 1000
"""A node takes part only if the nodes have on average at most so many times its examples."""
TRANSIENT = PREFIX + "secure."
"""Records whose keys begin so must not be saved, or a stage could be answered twice."""


def begin(node: NodeLink, content: RecordDict, server_round: int, measured: Weights) -> RecordDict:
    """Keep the update in an app's reply until it can be masked, and reply with public keys."""
    if not can_be_summed(node.link.uplink):
        raise InputError("secure aggregation needs the uplink summable or none")
    layout = node.link.layout
    model = node.take_model(content)[1] | measured
    base = node.start_of_training(measured=bool(measured))
    differences = dict(zip(layout.coded(base), layout.differences(model, base), strict=True))
    for name, old in layout.unfrozen(layout.bypassing(base)).items():
        wide = np.float64 if old.dtype.kind == "f" else np.int64
        differences[name] = np.asarray(model[name].astype(wide) - old.astype(wide))
    participant = Participant()
    examples = records.examples_in(records.part(content, records.METRICS, MetricRecord))
    node.store.put(_UPDATE, differences, round=server_round, examples=examples)
    node.store.put(_SECRETS, **asdict(participant))
    frame = frames.UpFrame(server_round, node.shard, participant.public_keys())
    return frames.with_frame(content, frame.to_bytes())


def answer(node: NodeLink, stage: int, request: bytes, least_nodes: int) -> bytes:
    """Return the reply to a later stage. After a `PayloadError`, the node is out of the round."""
    fields = node.store.notes(_SECRETS)
    node.store.drop(_SECRETS)
    if not fields or stage not in (Stage.SHARE, Stage.MASK, Stage.UNMASK):
        raise PayloadError("the node has no part in this secure sum; it may have restarted")
    participant = Participant(**fields)
    reader = Reader(request)
    if stage == Stage.UNMASK:
        return participant.unmask(reader)
    if stage == Stage.SHARE:
        reply = participant.share(reader, least_nodes)
    else:
        reply = _mask(node, participant, reader)
    node.store.put(_SECRETS, **asdict(participant))
    return reply


def _mask(node: NodeLink, participant: Participant, reader: Reader) -> bytes:
    """Mask the update with its residual. What rounding and projection drop is the next residual."""
    link = node.link
    differences = node.store.arrays(_UPDATE)
    kept = node.store.notes(_UPDATE)
    node.store.drop(_UPDATE)
    if not kept:
        raise PayloadError("the stage mask of the secure sum is out of turn")
    parts = Parts(link, node.replica, kept["round"])
    scales = Scales.read(reader, parts)
    reader.varint()  # The server's word on the node's examples, which could inflate its weight.
    examples = kept["examples"]
    # A node whose weight rounds to nothing would count for the threshold, and yet hide no one.
    if not examples <= scales.examples <= examples * scales.nodes * _MOST_IMBALANCE:
        raise PayloadError(f"its {examples} examples do not fit a sum over {scales.examples}")
    coded = link.layout.coded(differences)
    mode = "on" if link.up.is_identity else link.error_feedback
    compensated = node.store.feedback().compensate(list(coded.values()), mode)
    differences.update(zip(coded, compensated.total, strict=True))
    vector = scales.vector(parts.of(differences), examples)
    masked = participant.mask(reader, vector)
    decoded = parts.change(scales.mean(vector, examples)[0])
    sent = [decoded[name].astype(array.dtype) for name, array in coded.items()]
    node.store.put_feedback(compensated.after(sent))
    return scales.write_vector(masked)
