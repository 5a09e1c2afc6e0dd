"""Holds a server's replicas of its nodes' models: in memory up to a limit, then on disk."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from thinwire_link.common.saving import Saved, State
from thinwire_link.protocol.replica import Replica

Key = int | str
"""A node id, or the name of another model that shares the limit."""


class ReplicaStore(Saved):
    """Replicas by key. Those beyond `max_bytes` lie in a temporary folder within `parent`.

    The first to come stay in memory: nodes come in rotation, so the least recently used is the one
    that is needed next.
    """

    def __init__(self, max_bytes: float = 1e9, parent: Path | None = None) -> None:
        self.max_bytes = max_bytes
        self.bytes_in_memory = 0
        self._parent = parent
        self._folder: tempfile.TemporaryDirectory | None = None
        self._in_memory: dict[Key, Replica] = {}
        self._on_disk: dict[Key, tuple[list[str], Replica]] = {}
        """The names of each one's arrays, and the rest of it that is small."""

    def _path(self, key: Key) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory("", ".mirrors-", self._parent)
        return Path(self._folder.name, f"{key}.npz")

    def get(self, key: Key) -> Replica | None:
        """Return a replica, if there is one."""
        if key not in self._on_disk:
            return self._in_memory.get(key)
        names, small = self._on_disk[key]
        with np.load(self._path(key)) as file:
            arrays = list(file.values())
        memory, *steps = (array.tobytes() for array in arrays[len(names) :])
        model = dict(zip(names, arrays, strict=False))
        return replace(small, model=model, memory=memory, steps=tuple(steps))

    def put(self, key: Key, replica: Replica) -> None:
        """Add or replace a replica."""
        self.drop(key)
        if self.bytes_in_memory + size_of(replica) <= self.max_bytes:
            self._in_memory[key] = replica
            self.bytes_in_memory += size_of(replica)
        else:
            rest = (np.frombuffer(data, np.uint8) for data in (replica.memory, *replica.steps))
            np.savez(self._path(key), *replica.model.values(), *rest)
            self._on_disk[key] = (
                list(replica.model),
                replace(replica, model={}, memory=b"", steps=()),
            )

    def drop(self, key: Key) -> None:
        """Forget a replica."""
        if key in self._in_memory:
            self.bytes_in_memory -= size_of(self._in_memory.pop(key))
        if self._on_disk.pop(key, None):
            self._path(key).unlink()

    def clear(self) -> None:
        """Forget all replicas, and remove the folder."""
        for key in [*self._in_memory, *self._on_disk]:
            self.drop(key)
        if self._folder:
            self._folder.cleanup()
            self._folder = None

    def snapshot(self) -> State:
        """Return the replicas, which are read from disk one at a time."""
        return {"items": ((key, self.get(key)) for key in (*self._in_memory, *self._on_disk))}

    def restore(self, state: State) -> None:
        """Put the replicas back."""
        for key, replica in state["items"]:
            self.put(key, replica)


def size_of(replica: Replica) -> int:
    """Return the memory that a replica takes."""
    return replica.whole_size + len(replica.memory) + sum(map(len, replica.steps))
