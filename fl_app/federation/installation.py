"""Which thinwire a machine has."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

PACKAGES = ("thinwire_link", "strategies", "clients", "fl_app")
"""Those that a run needs on a node."""
_DISTRIBUTIONS = ("thinwire", "thinwire-device")


def release() -> str:
    """Return the number of the release."""
    found = (each for name in _DISTRIBUTIONS for each in metadata.distributions(name=name))
    return next(found).version


@cache
def version() -> str:
    """Return the release and a hash of its code, as in `0.1.0+5f2c81d0`."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted((Path(__file__).parents[2] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{release()}+{digest.hexdigest()[:8]}"
