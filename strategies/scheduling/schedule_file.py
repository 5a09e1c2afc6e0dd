"""A schedule in a text file: each line lists the shards that train in one round."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from thinwire_link.common.errors import InputError

_SHARD = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?")
"""A whole number, also as spreadsheets and `numpy.savetxt` write it."""
_FORM = "each line lists the shards of one round, from 0, with no header and no round numbers"


@dataclass(frozen=True)
class ScheduleFile:
    """The shards of each round, by line number. After its last line, the schedule repeats."""

    path: Path
    lines: dict[int, list[int]]

    @classmethod
    def read(cls, path: Path) -> "ScheduleFile":
        """Read numbers between commas, semicolons or spaces, or as Python prints lists."""
        from strategies.sheet import COMMENT, is_numbering, read_sheet

        whole = read_sheet(path, ignore=rf"""{COMMENT}|["'\[\]]""")
        sheet = whole.without_titles()
        lines = {
            number: _shards(cells, f"{path}, line {number}")
            for number, row in zip(sheet.lines.tolist(), sheet.rows(), strict=True)
            if (cells := re.findall(r"[^\s,;]+", " ".join(row)))
        }
        if not lines:
            raise InputError(f"{path} is empty; {_FORM}")
        schedule, first_column = cls(path, lines), [shards[0] for shards in lines.values()]
        titles = whole.lines[: len(whole) - len(sheet)]
        may_be_header = titles.size and sheet.separator == " " and schedule.most_active > 1
        if may_be_header and is_numbering(list(dict.fromkeys(first_column))):
            raise InputError(
                f"{path}, line {titles[-1]} may be a header above round numbers; {_FORM}. "
                "If it is a title, start it with #"
            )
        return schedule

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
            raise InputError(f"{where}: {cell[:30]!r} is not a shard; {_FORM}; # starts a comment")
        if (shard := int(float(cell))) in shards:
            raise InputError(f"{where} has shard {shard} twice; {_FORM}")
        shards[shard] = None
    return list(shards)
