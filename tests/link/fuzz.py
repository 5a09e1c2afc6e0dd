"""Fuzzes every decoder with atheris. What it finds belongs in `test_fuzz.py`.

    pip install atheris
    python -m tests.link.fuzz -max_total_time=300 -timeout=20 -rss_limit_mb=2000

An input's first byte picks the decoder. Payloads get a right checksum, or none would pass it.
"""

import contextlib
import inspect
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from flwr.app import RecordDict

from strategies.consensus import messages
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.rules import Rules
from tests.federations import link_of
from tests.link.test_contract import PINNED, awkward, layout, resealed
from thinwire_link import ModelLayout, PayloadError, parse
from thinwire_link.codecs.context import CodecContext
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.handshake import Handshake

LIKE = awkward()
MODEL = {str(place): array for place, array in enumerate(LIKE)}
BUDGET, CHANNEL = parse("budget(bytes=150)"), Channel(parse("sign"), ModelLayout(frozenset("3")))
BUDGETED = BUDGET.encode(LIKE, 7)
MEMORY = BUDGET.decode_and_remember(BUDGETED, LIKE, 7)[1]


def harmless(arrays):
    assert layout(arrays) == layout(LIKE)
    assert all(np.isfinite(array).all() for array in arrays)


def payload_decoder(text):
    codec = parse(text).given(CodecContext(side=LIKE))
    return lambda data: harmless(codec.decode(resealed(data), LIKE, 7))


def remembering(payload, memory):
    """Decode a step, and then use the memory that it leaves."""
    arrays, memory = BUDGET.given(CodecContext(memory=memory)).decode_and_remember(payload, LIKE, 7)
    harmless(arrays)
    BUDGET.given(CodecContext(memory=memory)).encode(LIKE, 7)


def device():
    return Device(0, PeerInfo(), Rules(link=link_of("sign")), MODEL, RecordDict())


def packet():
    (sender := device()).apply_training(MODEL, MODEL | {"3": -LIKE[3]}, 1, public=True)
    return sender.model_packets(1).for_versions({1: 0})[0].data


SECOND = BUDGET.given(CodecContext(memory=MEMORY)).encode(LIKE, 7)
DOWN = frames.DownFrame(3, 2, 1, (b"ab", b"c"), None, True, False, b"{}", b"m")
DECODERS = {
    **{
        text: (payload_decoder(text), bytes.fromhex(p["payload"])[:-4])
        for text, p in PINNED.items()
    },
    "assisted": (
        payload_decoder("nested"),
        parse("nested").given(CodecContext(assisted=True)).encode(LIKE, 7)[:-4],
    ),
    "after memory": (lambda data: remembering(resealed(data), MEMORY), SECOND[:-4]),
    "memory": (lambda data: remembering(SECOND, data), MEMORY),
    "long symbols": (
        lambda data: read_symbols(Reader(data), 5000, 3),
        write_symbols(np.arange(5000) ** 2 % 97 // 40),
    ),
    "step": (
        lambda data: harmless(list(CHANNEL.decode(data, MODEL, 7).change.values())),
        CHANNEL.encode(CHANNEL.outgoing(MODEL | {"3": -LIKE[3]}, MODEL), 7),
    ),
    "down frame": (frames.DownFrame.from_bytes, DOWN.to_bytes()),
    "private frame": (
        frames.DownFrame.from_bytes,
        replace(DOWN, private=True, echo=0.5).to_bytes(),
    ),
    "packet": (lambda data: device().receive(0, data), packet()),
    "relayed packets": (
        lambda data: messages.items_of(frames.with_frame(RecordDict(), data), 9),
        frames.frame_of(messages.with_items(RecordDict(), [([1, 2], b"abc"), ([3], b"")])),
    ),
    "up frame": (frames.UpFrame.from_bytes, frames.UpFrame(1, 2, b"abc").to_bytes()),
    "handshake": (
        lambda data: ((found := Handshake.from_bytes(data)).like(), found.link(None)),
        Handshake.of(link_of("qcs", "topk(k=3)"), MODEL, "arrays").to_bytes(),
    ),
}
"""Each decoder by name, with an input that it accepts."""


def decode(name, data):
    """Raise if a decoder does anything but refuse clearly or return sound arrays."""
    with warnings.catch_warnings(action="error"), contextlib.suppress(PayloadError, InputError):
        DECODERS[name][0](data)


def main():
    import atheris

    names = list(DECODERS)
    with tempfile.TemporaryDirectory() as corpus:
        for number, (name, (_, sound)) in enumerate(DECODERS.items()):
            decode(name, sound)
            Path(corpus, str(number)).write_bytes(bytes([number]) + sound)
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(("thinwire_link.", "strategies.consensus.")):
                for function in own_functions(module):
                    atheris.instrument_func(function)
        atheris.Setup(
            [*sys.argv, corpus], lambda data: data and decode(names[data[0] % len(names)], data[1:])
        )
        atheris.Fuzz()


def own_functions(module):
    """Yield the functions and methods that a module defines, except those that Numba compiles."""
    owned = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
    for value in [
        *owned,
        *(m for kind in owned if isinstance(kind, type) for m in vars(kind).values()),
    ]:
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and function.__code__.co_filename == module.__file__:
            yield function


if __name__ == "__main__":
    main()
