"""Where a server keeps its copies of what the nodes hold: in memory up to a limit, then on disk."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved, State, savable
from thinwire_link.protocol.channel import decode_whole, encode_whole

Key = int | str
"""A node id, or the name of another model that shares the limit."""


@savable("Mirror")
@dataclass(frozen=True)
class Mirror:
    """A node's model, the number of steps that led to it, and the codec's memory of them."""

    model: Weights
    version: int = 0
    memory: bytes = b""

    @property
    def size(self) -> int:
        """The bytes that it takes."""
        return sum(array.nbytes for array in self.model.values()) + len(self.memory)


class MirrorStore(Saved):
    """A mirror for each node id, which is `initial` until one is put.

    Those beyond `max_bytes` lie in a temporary folder within `folder`. The first to come stay in
    memory: nodes take turns, so the oldest is the one that is needed next.
    """

    def __init__(self, initial: Weights, max_bytes: float, folder: Path | None = None) -> None:
        self._initial = Mirror(initial)
        self._max_bytes, self._parent = max_bytes, folder
        self._kept: dict[Key, Mirror] = {}
        self._spilled: dict[Key, tuple[int, int]] = {}
        self.bytes_in_memory = 0

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix=".mirrors-", dir=self._parent)

    def _path(self, node: Key) -> Path:
        return Path(self._folder.name, str(node))

    def get(self, node: Key) -> Mirror:
        """Return a node's mirror."""
        if node not in self._spilled:
            return self._kept.get(node, self._initial)
        (version, split), data = self._spilled[node], self._path(node).read_bytes()
        return Mirror(decode_whole(data[split:], self._initial.model), version, data[:split])

    def put(self, node: Key, mirror: Mirror) -> None:
        """Replace a node's mirror."""
        self.drop(node)
        if self.bytes_in_memory + mirror.size <= self._max_bytes:
            self._kept[node] = mirror
            self.bytes_in_memory += mirror.size
        else:
            self._path(node).write_bytes(mirror.memory + encode_whole(mirror.model))
            self._spilled[node] = mirror.version, len(mirror.memory)

    def drop(self, node: Key) -> None:
        """Forget a node's mirror."""
        if old := self._kept.pop(node, None):
            self.bytes_in_memory -= old.size
        if self._spilled.pop(node, None):
            self._path(node).unlink()

    def snapshot(self) -> State:
        """Return the mirrors, which are read from disk one at a time."""
        return {"mirrors": ((key, self.get(key)) for key in (*self._kept, *self._spilled))}

    def restore(self, state: State) -> None:
        """Put the mirrors back."""
        for key, mirror in state["mirrors"]:
            self.put(key, mirror)

    def close(self) -> None:
        """Forget all mirrors, and remove the folder."""
        self._kept, self._spilled, self.bytes_in_memory = {}, {}, 0
        if folder := self.__dict__.pop("_folder", None):
            folder.cleanup()
