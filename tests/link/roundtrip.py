"""Inputs and small helpers that the tests of the codecs share."""

import json
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinwire_link import parse
from thinwire_link.entropy import rates

PINNED = json.loads((Path(__file__).parent / "payloads.json").read_text())
vectors = arrays(np.float32, st.integers(1, 60), elements=st.floats(-1e4, 1e4, width=32))


def awkward():
    """Values from integer arithmetic, so that they are the same with any NumPy."""
    ramp = (np.arange(240) ** 2 * 37 % 101 - 50) ** 3 / 2**17
    return [
        ramp.astype(np.float32).reshape(3, 4, 20),
        np.array(2**60 + 1, np.int64),
        np.array(-0.75, np.float32),
        ramp[:7].astype(np.float16),
        np.zeros((0, 4), np.float32),
        np.full(5, 0.25, np.float32),
        np.zeros(6, np.float32),
        ramp[7:12],
        np.array([True, False]),
    ]


def through(text, *tensors, seed=0):
    """Return the decoded tensor, or the list of them if there are several."""
    decoded = parse(text).round_trip(*tensors, seed=seed)
    return decoded if len(decoded) > 1 else decoded[0]


def entropy(symbols):
    return rates.entropy(np.unique(symbols, return_counts=True)[1])
