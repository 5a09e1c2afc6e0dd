"""Lists of names in notes and errors."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 5) -> str:
    """Return the first names, and the number of the others.

    >>> listed(["a", "b", "c", "d"], most=2)
    'a, b and 2 more'
    """
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(name[:60] for name in names[:most]) + more
