"""Reads the end of a log's text, while its logger writes and rotates it."""

import gzip
import re
import tempfile
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from clients.data.tables.header import read_text
from clients.data.tables.table import Table, key, short_key
from clients.natural import children
from strategies.sheet import separator_of
from thinwire_link.common.errors import InputError

ROTATED = re.compile(r"(?P<log>.+?\.\w+?)(?:\.(?P<age>\d{1,5})|[-.](?P<day>\d{4}[-\d_]+))(\.gz)?")
"""As logrotate and Python's logging name an earlier file: `log.csv.2.gz`, `log.csv-20240131`."""
_BLOCK = 1 << 18
_HEAD_LINES = 200
_QUOTED = re.compile(rb'"[^"]*"')
_USUAL_SHARE = 0.9


def rotations(path: Path) -> list[Path]:
    """Return the files of a log that exist, newest first."""
    matches = (ROTATED.fullmatch(file.name) for file in children(path.parent))
    own = [match for match in matches if match and match["log"] == path.name]
    own.sort(key=lambda match: match["day"] or "", reverse=True)
    own.sort(key=lambda match: int(match["age"] or 0))
    files = [path, *(path.with_name(match[0]) for match in own)]
    return [file for file in files if file.is_file()]


def read_end(
    path: Path, names: Sequence[str], size: int, *, is_private: bool = False
) -> tuple[Table | None, int]:
    """Return the rows in the last `size` bytes of a log, if it has any, and the bytes not needed.

    A file without a header takes that of another file of the log. In a private log, a damaged line
    becomes a row without readings.
    """
    files = rotations(path)
    tables = []
    for place, file in enumerate(files):
        if size <= 0:
            break
        text = _end(file, size + 1)
        head = _head(file, names)
        lines = text.splitlines()[1 if len(text) > size else len(head) :]
        size -= len(text)
        is_unfinished = bool(lines) and not text.endswith((b"\n", b"\r"))
        others = (_head(other, names) for other in [*files[place + 1 :], *files[:place]])
        head = head or next(filter(None, others), [])
        finished = lines[:-1] if is_unfinished else lines
        if table := _parsed(file.name, head, finished, names, is_private):
            if is_unfinished:
                table.notes.append(f"{file.name}: its last line has no line end yet, so it waits")
            tables.append(table)
    return _stacked(tables[::-1]) if tables else None, max(size, 0)


def _end(file: Path, size: int) -> bytes:
    """Return a file's last bytes. An archive that is still being written gives what it has."""
    if file.suffix != ".gz":
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - size, 0))
            return stream.read(size)
    blocks: deque[bytes] = deque(maxlen=size // _BLOCK + 2)
    try:
        with gzip.open(file) as archive:
            blocks.extend(iter(lambda: archive.read(_BLOCK), b""))
    except EOFError:
        pass
    except (gzip.BadGzipFile, zlib.error):
        raise InputError(f"{file.name} is a damaged archive; move it away") from None
    return b"".join(blocks)[-size:]


def _head(file: Path, names: Sequence[str]) -> list[bytes]:
    """Return a file's lines up to the one that names most of the columns, or none."""
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            lines = stream.read(_BLOCK).splitlines()[:_HEAD_LINES]
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return []
    wanted = [re.compile(rf"(?<!\w){re.escape(short_key(name))}(?!\w)") for name in set(names)]
    texts = [key(line.decode(errors="replace")) for line in lines]
    found = [sum(bool(name.search(text)) for name in wanted) for text in texts]
    best = [n for n, count in enumerate(found) if count == max(found) and 2 * count > len(wanted)]
    if not best or len({lines[n] for n in best}) > max(len(lines) // 2, 2):
        return []  # Each line may label its own readings.
    return lines[: min(best, key=lambda n: lines[n].startswith(b"#")) + 1]


def _parsed(
    name: str, head: list[bytes], lines: list[bytes], names: Sequence[str], is_private: bool
) -> Table | None:
    # A power cut leaves NUL bytes where the last lines should be.
    lines = [line.replace(b"\0", b"") for line in lines]
    lines = [line for line in lines if line.strip() and line not in head[-1:]]
    some = [line.decode(errors="replace") for line in [*head[-1:], *lines[-_HEAD_LINES:]]]
    separator = separator_of(some).encode()
    counts = [_cells(line, separator) for line in lines]
    [(usual, often)] = Counter(counts or [0]).most_common(1)
    most = max([usual, *(_cells(line, separator) for line in head[-1:])])
    least = usual if often >= _USUAL_SHARE * len(lines) else 1
    are_whole = [
        least <= n <= most or line.startswith(b"#") for line, n in zip(lines, counts, strict=True)
    ]
    if 2 * sum(are_whole) <= len(lines):  # The reader of tables will say what is wrong.
        are_whole = [True] * len(lines)
    stand_in = separator.join([b"#N/A"] * usual) if is_private else b""
    rows = [line if is_whole else stand_in for line, is_whole in zip(lines, are_whole, strict=True)]
    if not rows:
        return None
    with tempfile.TemporaryDirectory() as folder:
        extract = Path(folder, name)
        extract.write_bytes(b"\n".join([*head, *rows, b""]))
        table = read_text(extract, names)
    return replace(table, left_out=rows.count(b""), is_private=is_private)


def _cells(line: bytes, separator: bytes) -> int:
    """Return the number of a line's cells, or 0 if it has a stray quote or is not UTF-8."""
    bare = _QUOTED.sub(b"q", line) if b'"' in line else line
    if b'"' in bare or (not line.isascii() and "\ufffd" in line.decode(errors="replace")):
        return 0
    return len(bare.split(separator.strip(b" ") or None))


def _stacked(tables: Sequence[Table]) -> Table:
    """Return the rows of all tables under the columns of the last. One that lacks any has none."""
    last = tables[-1]

    def column(table: Table, name: str) -> pa.Array:
        return table.cells(name) if table.has(name) else pa.repeat("", len(table))

    return replace(
        last,
        columns={n: pa.concat_arrays([column(table, n) for table in tables]) for n in last.columns},
        rows=np.concatenate([table.rows for table in tables]),
        notes=[note for table in tables for note in table.notes],
        left_out=sum(table.left_out for table in tables),
    )
