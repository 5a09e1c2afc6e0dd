"""What a device keeps between calls, as arrays, numbers and bytes in a Flower `RecordDict`."""

from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from thinwire_link.common import records
from thinwire_link.common.records import Weights

_PREFIX = "peer."
_NOTES = ".notes"


class Store:
    """Models by name, each with its notes. A model is unpacked only when it is asked for."""

    def __init__(self, state: RecordDict) -> None:
        self._state = state

    def model(self, name: str) -> Weights:
        """Return a model, which is empty if none has that name."""
        return records.from_record(records.part(self._state, _PREFIX + name, ArrayRecord))

    def notes(self, name: str) -> dict[str, Any]:
        """Return the notes under a name."""
        return dict(self._state.get(_PREFIX + name + _NOTES, {}))

    def put(self, name: str, model: Weights | None = None, **notes: Any) -> None:
        """Replace a model, if one is given, and some of its notes."""
        if model is not None:
            self._state[_PREFIX + name] = records.to_record(model)
        if notes:
            self._state[_PREFIX + name + _NOTES] = ConfigRecord(self.notes(name) | notes)

    def drop(self, name: str) -> None:
        """Forget a model and its notes."""
        for key in (_PREFIX + name, _PREFIX + name + _NOTES):
            self._state.pop(key, None)

    def shards(self, kind: str) -> list[int]:
        """Return each n for which there are notes under `kind.n`."""
        start = f"{_PREFIX}{kind}."
        keys = (key for key in self._state if key.startswith(start) and key.endswith(_NOTES))
        return sorted(int(key[len(start) : -len(_NOTES)]) for key in keys)
