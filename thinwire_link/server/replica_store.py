"""Holds a server's replicas of its nodes' models: in memory up to a limit, then on disk."""

import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved, State
from thinwire_link.protocol.channel import decode_whole, encode_whole
from thinwire_link.replica import Replica

Key = int | str
"""A node id, or the name of another model that shares the limit."""


class ReplicaStore(Saved):
    """A replica for each key, without its steps. It is `initial` until one is put.

    Those beyond `max_bytes` lie in a temporary folder within `folder`. The first to come stay in
    memory: nodes come in rotation, so the least recently used is the one that is needed next.
    """

    def __init__(self, initial: Weights, max_bytes: float, folder: Path | None = None) -> None:
        self.initial = Replica(initial).checked()
        self._max_bytes, self._parent = max_bytes, folder
        self._in_memory: dict[Key, Replica] = {}
        self._on_disk: dict[Key, tuple[int, int]] = {}
        self.bytes_in_memory = 0

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix=".mirrors-", dir=self._parent)

    def _path(self, key: Key) -> Path:
        return Path(self._folder.name, str(key))

    def get(self, key: Key) -> Replica:
        """Return a replica."""
        if key not in self._on_disk:
            return self._in_memory.get(key, self.initial)
        (version, split), data = self._on_disk[key], self._path(key).read_bytes()
        return Replica(decode_whole(data[split:], self.initial.model), version, data[:split])

    def put(self, key: Key, replica: Replica) -> None:
        """Replace a replica."""
        self.drop(key)
        if self.bytes_in_memory + _size(replica) <= self._max_bytes:
            self._in_memory[key] = replace(replica, steps=())
            self.bytes_in_memory += _size(replica)
        else:
            self._path(key).write_bytes(replica.memory + encode_whole(replica.model))
            self._on_disk[key] = replica.version, len(replica.memory)

    def drop(self, key: Key) -> None:
        """Forget a replica."""
        if old := self._in_memory.pop(key, None):
            self.bytes_in_memory -= _size(old)
        if self._on_disk.pop(key, None):
            self._path(key).unlink()

    def snapshot(self) -> State:
        """Return the replicas, which are read from disk one at a time."""
        return {"mirrors": ((key, self.get(key)) for key in (*self._in_memory, *self._on_disk))}

    def restore(self, state: State) -> None:
        """Put the replicas back."""
        for key, replica in state["mirrors"]:
            self.put(key, replica)

    def close(self) -> None:
        """Forget all replicas, and remove the folder."""
        self._in_memory, self._on_disk, self.bytes_in_memory = {}, {}, 0
        if folder := self.__dict__.pop("_folder", None):
            folder.cleanup()


def _size(replica: Replica) -> int:
    return sum(array.nbytes for array in replica.model.values()) + len(replica.memory)
