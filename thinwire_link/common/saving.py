"""How an object declares the state that a checkpoint stores.

State is stored under explicit keys, which are part of the checkpoint's format. A change of a key
needs a step in `fl_app/migration.py`.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

State = dict[str, Any]

_Class = TypeVar("_Class", bound=type)

STORED_CLASSES: dict[str, type] = {}
"""The only classes that reading a state ever makes, by their keys."""


def savable(key: str) -> Callable[[_Class], _Class]:
    """Allow a dataclass, a pydantic model or an enum within a state, under `key`."""

    def register(kind: _Class) -> _Class:
        if STORED_CLASSES.setdefault(key, kind) is not kind:
            raise TypeError(f"two savable classes have the key {key}")
        return kind

    return register


class Saved:
    """An object with state. `SAVED` maps each stored key to an attribute that changes in a run.

    An attribute that is `Saved` itself is restored in place.

    >>> class Counter(Saved):
    ...     SAVED, count = {"n": "count"}, 0
    >>> counter = Counter()
    >>> counter.restore({"n": 3})
    >>> counter.count, counter.snapshot()
    (3, {'n': 3})
    """

    SAVED: ClassVar[Mapping[str, str]] = {}

    def snapshot(self) -> State:
        """Return the state. It shares memory with the object, so write it before going on."""
        values = {key: getattr(self, name) for key, name in self.SAVED.items()}
        return {k: v.snapshot() if isinstance(v, Saved) else v for k, v in values.items()}

    def restore(self, state: State) -> None:
        """Load a state into an object that was built with the same settings."""
        for key, name in self.SAVED.items():
            part = getattr(self, name)
            if isinstance(part, Saved) and state[key] is not None:
                part.restore(state[key])
            else:
                setattr(self, name, copy.copy(state[key]))
