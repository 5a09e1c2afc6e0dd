"""Saved state on disk: a zip file with a JSON tree, and arrays and long bytes beside it.

Nothing is pickled: reading makes only plain values, Flower's records and `savable` classes.
"""

import dataclasses
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from pydantic import BaseModel

from fl_app import migration
from thinwire_link.common.errors import InputError, ThinwireError, describe, one_line
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.saving import STORED_CLASSES

FORMAT = 2
_TREE = "state.json"
_FORMAT_FILE = "format"
"""A file of format 1 lacks it."""
_INLINE_BYTES = 64
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (ArrayRecord, ConfigRecord, MetricRecord, RecordDict, dict)
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_PLAIN_CLASSES: dict[str, Any] = {"Array": Array, "Error": Error, "dict": dict}
# fmt: off
_METADATA = (
    "run_id", "message_id", "src_node_id", "dst_node_id", "reply_to_message_id", "group_id",
    "created_at", "ttl", "message_type",
)
# fmt: on


def write(path: Path, state: Any) -> None:
    """Write a state. An iterator within it is written, and later read, one item at a time."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_FORMAT_FILE, str(FORMAT))
        archive.writestr(_TREE, json.dumps(_Writer(archive).node(state)))


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Give the state in a file, in today's form. Its iterators last as long as the block."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = int(archive.read(_FORMAT_FILE)) if _FORMAT_FILE in archive.namelist() else 1
            if found > FORMAT:
                raise InputError(f"{path} has format {found}, from a later thinwire")
            state = _Reader(archive, is_old=found == 1).value(json.loads(archive.read(_TREE)))
            yield migration.state_of_format_1(state) if found == 1 else state
    except ThinwireError:
        raise
    except Exception as error:  # Also what the block meets, such as a missing key.
        raise InputError(f"{path} is damaged: {one_line(describe(error), 200)}") from error


@dataclasses.dataclass
class _Writer:
    """A node of the tree is a plain value, or a list of a kind and its content."""

    archive: zipfile.ZipFile

    def node(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, bytes):
            if len(value) <= _INLINE_BYTES:
                return ["hex", value.hex()]
            name = self._next_name()
            self.archive.writestr(name, value)
            return ["bytes", name]
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return [name, [[self.node(key), self.node(item)] for key, item in value.items()]]
        if isinstance(value, Iterator):
            return ["iterator", list(map(self.node, value))]
        if (name := type(value).__name__) in _SEQUENCES:
            return [name, list(map(self.node, value))]
        name, fields = _described(value)
        return [name, {key: self.node(item) for key, item in fields.items()}]

    def _array(self, value: np.ndarray | np.generic) -> Any:
        if value.dtype == object:
            return ["integers", [int(number) for number in np.ravel(value)]]
        name = self._next_name() + ".npy"
        with self.archive.open(name, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]

    def _next_name(self) -> str:
        return str(len(self.archive.filelist))


def _described(value: Any) -> tuple[str, dict[str, Any]]:
    """Return the key of an object's class, and its fields."""
    if isinstance(value, Array):
        return "Array", {key: getattr(value, key) for key in ("dtype", "shape", "stype", "data")}
    if isinstance(value, Error):
        return "Error", {"code": int(value.code), "reason": value.reason}
    if isinstance(value, Message):
        body = {"error": value.error} if value.has_error() else {"content": value.content}
        metadata = {key: getattr(value.metadata, key) for key in _METADATA}
        return "Message", {"metadata": metadata, **body}
    name = next((k for k, kind in STORED_CLASSES.items() if kind is type(value)), None)
    if name is None:
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    if isinstance(value, Enum):
        return name, {"value": value.value}
    is_model = isinstance(value, BaseModel)
    fields = dict(value) if is_model else [field.name for field in dataclasses.fields(value)]
    return name, {field: getattr(value, field) for field in fields}


@dataclasses.dataclass
class _Reader:
    archive: zipfile.ZipFile
    is_old: bool

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, content = node
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.value(key): self.value(item) for key, item in content})
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.value, content))
        match kind:
            case "iterator":
                return map(self.value, content)
            case "hex":
                return bytes.fromhex(content)
            case "bytes":
                return self.archive.read(content)
            case "integers":
                return np.array(content, object)
            case "array" | "scalar":
                with self.archive.open(content) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                return array if kind == "array" else array[()]
        fields = {key: self.value(item) for key, item in content.items()}
        if kind == "Message":
            return make_message(Metadata(**fields.pop("metadata")), **fields)
        if self.is_old:
            kind, fields = migration.class_of_format_1(kind, fields)
        if kind in _PLAIN_CLASSES:
            return _PLAIN_CLASSES[kind](**fields)
        if (stored := STORED_CLASSES.get(kind)) is None:
            raise zipfile.BadZipFile(f"it holds a {kind}")
        return stored(**fields)
