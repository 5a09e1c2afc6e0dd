import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinwire_link import parse
from thinwire_link.entropy import rates

vectors = arrays(np.float32, st.integers(1, 60), elements=st.floats(-1e4, 1e4, width=32))


def through(text, *tensors, seed=0):
    """Return the decoded tensor, or the list of them if there are several."""
    decoded = parse(text).round_trip(*tensors, seed=seed)
    return decoded if len(decoded) > 1 else decoded[0]


def entropy(symbols):
    return rates.entropy(np.unique(symbols, return_counts=True)[1])
