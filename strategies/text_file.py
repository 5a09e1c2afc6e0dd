"""Small text files that a user has typed or exported."""

import re
import tomllib
from pathlib import Path
from typing import Any

from thinwire_link.common.errors import InputError

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
"""A spreadsheet's error, such as #REF!, is no comment: it would hide the rest of its line."""


def lines_of(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, without their comments."""
    return [_COMMENT.sub("", line) for line in path.read_text("utf-8-sig").splitlines()]


def read_toml(path: Path) -> dict[str, Any]:
    """Read a file of `key = value` lines."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'lines are key = value, with text in straight quotes: dataset = "digits"'
        raise InputError(f"{path}: {error}; {hint}") from None
