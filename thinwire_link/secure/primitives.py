"""The protocol's cryptography, all from libraries: X25519, HKDF, AES and Shamir's sharing.

Each secret is 128 bits from the system's randomness, and serves for one round.
"""

from collections.abc import Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.common.keystream import KEY_BYTES, KeyStream

SECRET_BYTES = KEY_BYTES
PUBLIC_BYTES = 32
CHECK_BYTES = 8
SEALED_BYTES = 2 * SECRET_BYTES + 16
"""Two shares, and the tag of AES-GCM."""
_NONCE = bytes(12)
"""Each key encrypts one message."""


def _derived(secret: bytes, purpose: bytes, size: int = KEY_BYTES) -> bytes:
    return HKDF(SHA256(), size, None, b"thinwire secure aggregation 1/" + purpose).derive(secret)


def _private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(secret, b"key pair", 32))


def public_key(secret: bytes) -> bytes:
    """Return the public half of the key pair that a secret stands for."""
    return _private_key(secret).public_key().public_bytes_raw()


def check_value(secret: bytes) -> bytes:
    """Return a hash by which the server knows that it has put a secret together rightly."""
    return _derived(secret, b"check", CHECK_BYTES)


def agreed(secret: bytes, other: bytes) -> bytes:
    """Return what only the holders of `secret` and of the public key `other` can compute."""
    try:
        return _private_key(secret).exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise PayloadError("a public key is unusable") from None


def sealed(shared: bytes, sender: bytes, shares: bytes) -> bytes:
    """Encrypt under an `agreed` secret. The `sender`'s public key sets the two directions apart."""
    return AESGCM(_derived(shared, b"shares" + sender)).encrypt(_NONCE, shares, None)


def opened(shared: bytes, sender: bytes, box: bytes) -> bytes:
    """Return what was `sealed`."""
    try:
        return AESGCM(_derived(shared, b"shares" + sender)).decrypt(_NONCE, box, None)
    except InvalidTag:
        raise PayloadError("a neighbour's shares were altered") from None


def mask(secret: bytes, size: int) -> NDArray[np.uint64]:
    """Return `size` uniform words."""
    return KeyStream(_derived(secret, b"mask")).words(size, np.uint64)


def pair_mask(secret: bytes, other: bytes, size: int) -> NDArray[np.uint64]:
    """Return a mask that is the negative, modulo 2⁶⁴, of the one that `other`'s holder gets."""
    words = mask(agreed(secret, other), size)
    return words if public_key(secret) < other else -words


def split(secret: bytes, threshold: int, holders: int) -> list[bytes]:
    """Return a share for each holder. Fewer than `threshold` of them tell nothing.

    >>> shares = split(b"sixteen bytes...", 2, 3)
    >>> combined({0: shares[0], 2: shares[2]})
    b'sixteen bytes...'
    """
    return [share for _, share in Shamir.split(threshold, holders, secret, ssss=False)]


def combined(shares: Mapping[int, bytes]) -> bytes:
    """Return the secret, given as many shares as its threshold by their holders' places."""
    return Shamir.combine([(place + 1, share) for place, share in shares.items()], ssss=False)
