import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinwire_link import parse

vectors = arrays(np.float32, st.integers(1, 60), elements=st.floats(-1e4, 1e4, width=32))


def through(text, *tensors, seed=0):
    """Return the decoded tensor, or the list of them if there are several."""
    codec, tensors = parse(text), [np.asarray(tensor) for tensor in tensors]
    decoded = codec.decode(codec.encode(tensors, seed), tensors, seed)
    return decoded if len(decoded) > 1 else decoded[0]
