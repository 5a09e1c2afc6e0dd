"""A schedule that the user has written down: a line of shards for each round."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strategies.text_file import lines_of
from thinwire_link.common.errors import InputError

_SHARD = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?")
"""A whole number, also as spreadsheets and `numpy.savetxt` write it."""
_FORM = "each line lists the shards of one round, from 0, with no header and no round numbers"


@dataclass(frozen=True)
class ScheduleFile:
    """The rounds of a file, by their line numbers. After the last, they start again."""

    path: Path
    lines: dict[int, list[int]]

    @classmethod
    def read(cls, path: Path) -> "ScheduleFile":
        """Read numbers between commas, semicolons or spaces. `#` starts a comment."""
        try:
            text = lines_of(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        lines = {
            number: _shards(cells, f"{path}, line {number}")
            for number, line in enumerate(text, 1)
            if (cells := re.findall(r"[^\s,;\"'\[\]]+", line))
        }
        if not lines:
            raise InputError(f"{path} is empty; {_FORM}")
        return cls(path, lines)

    @property
    def most_active(self) -> int:
        """The number of shards in the longest line."""
        return max(map(len, self.lines.values()))

    def check(self, nodes: int) -> None:
        """Refuse shards that a run of `nodes` nodes does not have."""
        for number, shards in self.lines.items():
            if max(shards) >= nodes:
                raise InputError(
                    f"schedule: {self.path}, line {number} names shard {max(shards)}, "
                    f"but those of this run are 0 to {nodes - 1}"
                )

    def __call__(
        self, server_round: int, shards: Sequence[int], count: int, rng: np.random.Generator
    ) -> Sequence[int]:
        rounds = list(self.lines.values())
        return rounds[(server_round - 1) % len(rounds)]


def _shards(cells: list[str], where: str) -> list[int]:
    shards: dict[int, None] = {}
    for cell in cells:
        if not (_SHARD.fullmatch(cell) and float(cell).is_integer()):
            raise InputError(f"{where}: {cell[:30]!r} is not a shard; {_FORM}")
        if (shard := int(float(cell))) in shards:
            raise InputError(f"{where} has shard {shard} twice; {_FORM}")
        shards[shard] = None
    return list(shards)
