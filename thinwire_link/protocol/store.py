"""What a node keeps from one message to the next, as records in Flower's `context.state`."""

from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.protocol.damping import Damper
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.replica import Replica
from thinwire_link.protocol.steering import Steering

_NOTES = ".notes"
_STEERING = "steering."
_FEEDBACK_ARRAYS = ("residual", "curvature", "last-sent")


class NodeStore:
    """Holds arrays and notes, which are plain values, by name. Its keys begin with `prefix`."""

    def __init__(self, state: RecordDict, prefix: str) -> None:
        self._state = state
        self._prefix = prefix

    def arrays(self, name: str) -> Weights:
        """Return the arrays under a name, read-only. Without any, the result is empty."""
        record = self._state.get(self._prefix + name)
        return records.views(record) if isinstance(record, ArrayRecord) else {}

    def notes(self, name: str) -> dict[str, Any]:
        """Return the notes under a name."""
        return dict(self._state.get(self._prefix + name + _NOTES, {}))

    def put(self, name: str, arrays: Weights | None = None, **notes: Any) -> None:
        """Replace the arrays under a name, if any are given, and some of its notes."""
        if arrays:
            self._state[self._prefix + name] = records.to_record(arrays)
        if notes:
            self._state[self._prefix + name + _NOTES] = ConfigRecord(self.notes(name) | notes)

    def drop(self, name: str) -> None:
        """Forget the arrays and the notes under a name."""
        self._state.pop(self._prefix + name, None)
        self._state.pop(self._prefix + name + _NOTES, None)

    def numbers(self, kind: str) -> list[int]:
        """Return each n for which there are notes under the name `kind.n`."""
        start = f"{self._prefix}{kind}."
        keys = (key for key in self._state if key.startswith(start) and key.endswith(_NOTES))
        return sorted(int(key[len(start) : -len(_NOTES)]) for key in keys)

    def replica(self, name: str, initial: Weights) -> Replica:
        """Return a replica. Until one is put, that is version 0 of the `initial` model."""
        notes = self.notes(name)
        model = self.arrays(name) or initial
        steps = tuple(notes.get("steps", ()))
        steering = self._steering(name)
        return Replica(model, notes.get("version", 0), notes.get("memory", b""), steps, steering)

    def put_replica(self, name: str, new: Replica, **notes: Any) -> None:
        """Replace a replica, and some of its other notes."""
        notes |= {"version": new.version, "memory": new.memory, "steps": list(new.steps)}
        self.put(name, new.model, **notes)
        self._put_steering(name, new.steering)

    def _steering(self, name: str) -> Steering:
        return Steering(**self.notes(_STEERING + name))

    def _put_steering(self, name: str, new: Steering) -> None:
        if new != self._steering(name):
            self.put(_STEERING + name, **vars(new))

    def feedback(self) -> ErrorFeedback:
        """Return the node's error feedback."""
        residual, curvature, last = (list(self.arrays(name).values()) for name in _FEEDBACK_ARRAYS)
        notes = self.notes("feedback")
        weight = notes.pop("weight", 1.0)
        damper = Damper(**notes, last=last)
        return ErrorFeedback(residual, weight, curvature, damper, self._steering("feedback"))

    def put_feedback(self, new: ErrorFeedback) -> None:
        """Replace the node's error feedback."""
        notes: dict[str, Any] = vars(new.damper) | {"weight": new.weight}
        lists = (new.residual, new.curvature, notes.pop("last"))
        for name, arrays in zip(_FEEDBACK_ARRAYS, lists, strict=True):
            self.drop(name)
            self.put(name, {str(place): array for place, array in enumerate(arrays)})
        self.put("feedback", **notes)
        self._put_steering("feedback", new.steering)
