"""Opens text files, and reads TOML and JSON. Each error is one line that names the file."""

import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from thinwire_link.common.errors import InputError, one_line

_MAX_DOCUMENT_CHARACTERS, _MAX_DEPTH = 1 << 24, 32


@contextmanager
def opened(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a UTF-8 file, which may have a byte order mark and any line ends."""
    try:
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file."""
    hint = 'lines are key = value, with text in straight quotes: dataset = "digits"'
    return _document(path, tomllib.loads, f": {{}}; {hint}")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object. The caller checks its keys."""
    return _document(path, json.loads, " is damaged: {}")


def _document(path: Path, parse: Callable[[str], Any], message: str) -> dict[str, Any]:
    with opened(path) as file:
        text = file.read(_MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > _MAX_DOCUMENT_CHARACTERS:
        raise InputError(f"{path} is too large: such a file has at most 16 MB")
    try:
        document = parse(text)
        _check_depth(document)
    except RecursionError:
        raise InputError(f"{path} is nested more than {_MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise InputError(f"{path}{message.format(one_line(str(error), 200))}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}{message.format('it holds no keys with values')}")
    return document


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, depth + 1)
