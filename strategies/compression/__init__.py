"""Compression as a layer: codecs, and the two ends of a link that uses them.

>>> import numpy as np
>>> codec = parse("uniform(bits=2)")
>>> arrays = [np.array([-1.0, 0.0, 0.9, 3.0], np.float32)]
>>> codec.decode(codec.encode(arrays, seed=0), arrays, seed=0)
[array([-1.,  0.,  1.,  3.], dtype=float32)]
"""

from strategies.compression.catalog import CODECS, parse
from strategies.compression.codec import Codec
from strategies.compression.link import Link
from strategies.compression.mod import CompressionMod, shared_model
from strategies.compression.wrapper import Compressed
from strategies.errors import PayloadError

__all__ = [
    "CODECS",
    "Codec",
    "Compressed",
    "CompressionMod",
    "Link",
    "PayloadError",
    "parse",
    "shared_model",
]
