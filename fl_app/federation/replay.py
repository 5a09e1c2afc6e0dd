"""Brings a device from weights that it holds to those of a later version.

The frames are those of the runs in between, so this costs what their downlink did.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from thinwire_link import Link, Replica
from thinwire_link.common.errors import ThinwireError
from thinwire_link.common.records import ARRAYS, Weights
from thinwire_link.entropy.wire import Reader, sized, varint
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.whole import checksum, encode_whole


def write_weights(path: Path, weights: Weights) -> None:
    """Store a model's arrays."""
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **weights)


def read_weights(path: Path) -> Weights:
    """Return what `write_weights` has stored."""
    with np.load(path, allow_pickle=False) as file:
        return dict(file)


def frame_of_run(first: Weights, saved: Weights, link: Link, steps: Sequence[bytes]) -> bytes:
    """Return the frame from a run's first model to its saved one, or nothing if `steps` miss it."""
    handshake = Handshake.of(link, first, ARRAYS).to_bytes()
    frame = DownFrame(0, len(steps), checksum(saved), tuple(steps), handshake=handshake).to_bytes()
    with suppress(ThinwireError):
        followed(first, joined([frame]))
        return frame
    return b""


def whole_frame(weights: Weights) -> bytes:
    """Return the frame that leads to these weights from any."""
    empty = DownFrame(0, 0, checksum(weights))
    return replace(empty, whole=encode_whole(weights)).to_bytes()


def joined(frames: Sequence[bytes]) -> bytes:
    """Return several frames as one payload."""
    return varint(len(frames)) + b"".join(map(sized, frames))


def followed(weights: Weights, payload: bytes) -> Weights:
    """Return where an untrusted payload of `joined` leads the weights, or raise `PayloadError`."""
    reader = Reader(payload)
    for _ in range(reader.varint(len(payload))):
        frame = DownFrame.from_bytes(bytes(reader.sized()))
        link = Handshake.from_bytes(frame.handshake).link(None) if frame.handshake else Link()
        weights = Replica(weights).follow(link, frame).model
    reader.finish()
    return weights
