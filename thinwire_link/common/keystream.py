"""A cryptographic pseudorandom generator: the key stream of AES in counter mode."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

KEY_BYTES = 16


class KeyStream:
    """An endless stream of uniform words, which only a holder of the key can predict.

    >>> KeyStream(bytes(16)).words(4, "u1").tobytes().hex()  # AES of zeros, under a key of zeros.
    '66e94bd4'
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int, dtype: DTypeLike) -> NDArray:
        """Return the next `count` integers of a type."""
        kind = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._cipher.update(bytes(count * kind.itemsize)), kind)
