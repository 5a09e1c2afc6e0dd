"""NNCodec's coder as a thinwire codec, for comparison only.

    pip install --no-deps nncodec==2.1.3

Its model readers would need PyTorch and NumPy 1. They are left out: the coder takes plain arrays.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import numpy as np
from numpy.typing import NDArray

sys.modules.setdefault("nncodec.framework", mock.Mock())
from nncodec import nnc  # noqa: E402


@dataclass(frozen=True)
class NNCodec:
    """DeepCABAC with a step of about 2^(qp/4), for biases too. `trellis` is its `use_dq`."""

    qp: int
    trellis: bool = False

    def encode(self, arrays: Sequence[NDArray], seed: int) -> bytes:
        # Outputs first, as in PyTorch, for which its skipping of rows is made.
        tensors = {str(place): np.ascontiguousarray(array.T) for place, array in enumerate(arrays)}
        stream = nnc.compress(
            tensors,
            bitstream_path=os.devnull,
            qp=self.qp,
            nonweight_qp=self.qp,
            use_dq=self.trellis,
            row_skipping=True,
            verbose=False,
            return_bitstream=True,
        )
        return bytes(stream)

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        tensors = nnc.decompress(bytearray(payload), verbose=False)
        return [tensors[str(n)].reshape(array.shape[::-1]).T for n, array in enumerate(like)]
