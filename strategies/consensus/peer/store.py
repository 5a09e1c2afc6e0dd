"""What a device keeps between calls, as arrays, numbers and bytes in a Flower `RecordDict`."""

from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray

from thinwire_link import Replica
from thinwire_link.common import records
from thinwire_link.common.records import Weights

OWN, PUBLIC, _RESIDUAL = "own", "public", "owed"
_PREFIX, _NOTES = "peer.", ".notes"


class Store:
    """Models by name, each with notes: plain values. A model is unpacked only when asked for."""

    def __init__(self, state: RecordDict, initial: Weights) -> None:
        self._state, self._initial = state, initial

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

    def replica(self, name: str) -> Replica:
        """Return a replica, which is version 0 of the initial model until one is put."""
        model, notes = self.model(name) or self._initial, self.notes(name)
        steps = tuple(notes.get("steps", ()))
        return Replica(model, notes.get("version", 0), notes.get("memory", b""), steps)

    def put_replica(self, name: str, new: Replica, **notes: Any) -> None:
        """Replace a replica, and some other notes."""
        notes |= {"version": new.version, "memory": new.memory, "steps": list(new.steps)}
        self.put(name, new.model, **notes)

    def residual(self) -> list[NDArray]:
        """Return what the device has learnt and not yet been able to publish."""
        return list(self.model(_RESIDUAL).values())

    def put_residual(self, residual: list[NDArray]) -> None:
        """Replace the residual."""
        self.drop(_RESIDUAL)
        self.put(_RESIDUAL, {str(place): array for place, array in enumerate(residual)} or None)

    def drop(self, name: str) -> None:
        """Forget a model and its notes."""
        for key in (_PREFIX + name, _PREFIX + name + _NOTES):
            self._state.pop(key, None)

    def shards(self, kind: str) -> list[int]:
        """Return each n for which there are notes under `kind.n`."""
        start = f"{_PREFIX}{kind}."
        keys = (key for key in self._state if key.startswith(start) and key.endswith(_NOTES))
        return sorted(int(key[len(start) : -len(_NOTES)]) for key in keys)
