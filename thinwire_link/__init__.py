"""Compression for any Flower app: codecs, and the two ends of a link that uses them.

Wrap the strategy in `Compressed`, and give the ClientApp a `CompressionMod`. A codec works alone:

>>> import numpy as np
>>> codec = parse("uniform(bits=2)")
>>> arrays = [np.array([-1.0, 0.0, 0.9, 3.0], np.float32)]
>>> codec.decode(codec.encode(arrays, seed=0), arrays, seed=0)
[array([-1.,  0.,  1.,  3.], dtype=float32)]
"""

from thinwire_link.codecs.catalog import CODECS, parse
from thinwire_link.codecs.codec import Codec
from thinwire_link.common.errors import PayloadError
from thinwire_link.compressed import Compressed
from thinwire_link.mod import CompressionMod, shared_model
from thinwire_link.protocol.layout import ModelLayout
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.replica import Replica

__all__ = [
    "CODECS",
    "Codec",
    "Compressed",
    "CompressionMod",
    "Link",
    "ModelLayout",
    "PayloadError",
    "Replica",
    "parse",
    "shared_model",
]
