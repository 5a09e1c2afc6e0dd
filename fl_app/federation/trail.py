"""The versions of each model, as a federation's server keeps them.

models/NAME/trail.json        every version, and which of them each device holds
models/NAME/7/                a version's `shared.npz`, its `steps`, and any `network`
models/NAME/examples/HASH/    a model's own `task.json`, test samples and `settings.json`
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fl_app import atomic
from fl_app.shelf import MODELS, Name, Number, Orders
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

FILE = "trail.json"
STEPS = "steps"
"""The frame that leads to a version from the first model of its run, if it is short."""
NETWORK = "network"
"""A user's network, as a `Parcel` has it."""
EXAMPLE_SETTINGS = "settings.json"


class Entry(BaseModel):
    """One version. A number is never given twice, so a run that did not finish keeps its entry."""

    number: Number
    status: Literal["unfinished", "released", "withdrawn"] = "unfinished"
    run: str
    """The run's folder."""
    key: str
    made: str
    base: Number
    """The version that its run went on from, or 0."""
    first_checksum: int
    """Of the model that its run began with."""
    settings: dict[str, str]
    """Those that a run needs to go on from it."""
    is_private: bool = False
    metric: str = ""
    score: float | None = None
    """On the server's test set."""
    is_useful: bool = True
    """Whether some device took it. Where none has told, whether it beats the baseline."""


class Trail(BaseModel):
    """The versions of one model, oldest first."""

    format: Literal[1] = 1
    name: Name
    versions: list[Entry] = []
    holds: dict[int, list[Number]] = {}
    """For each shard, the versions whose exact weights its device has."""
    has_older_models: bool = False
    """Whether devices have a model from a release that kept no versions."""
    server: Path = Path()

    @classmethod
    def read(cls, server: Path, name: str) -> Self:
        """Return a name's trail in a server's folder. It may have no version yet."""
        path = server / MODELS / name / FILE
        try:
            found = cls.model_validate_json(path.read_bytes()) if path.exists() else cls(name=name)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {notation.complaints(error)[0]}") from None
        found.server = server
        return found

    @classmethod
    def all_of(cls, server: Path) -> list[Self]:
        """Return the trail of each name."""
        paths = sorted(server.glob(f"{MODELS}/*/{FILE}"))
        return [cls.read(server, path.parent.name) for path in paths]

    @classmethod
    @contextmanager
    def changing(cls, server: Path, name: str) -> Iterator[Self]:
        """Give a trail, and store it after the block."""
        folder = server / MODELS / name
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            trail = cls.read(server, name)
            yield trail
            with atomic.replacing(folder / FILE) as draft:
                draft.write_text(trail.model_dump_json(indent=1, exclude={"server"}), "utf-8")

    def folder(self, number: int) -> Path:
        """Return where a version's files are."""
        return self.server / MODELS / self.name / str(number)

    def example_folder(self, example: str) -> Path:
        """Return where the files are that a value of the setting `example` stands for."""
        return self.server / MODELS / self.name / "examples" / example if example else self.server

    def entry(self, number: int) -> Entry:
        """Return a version."""
        for entry in self.versions:
            if entry.number == number:
                return entry
        raise InputError(f"model: {self.name} has no version {number}")

    @property
    def finished(self) -> list[Entry]:
        """The versions whose runs have finished."""
        return [entry for entry in self.versions if entry.status != "unfinished"]

    @property
    def latest(self) -> Entry | None:
        """The newest version that is useful, and has not been rolled back."""
        usable = (e for e in reversed(self.versions) if e.status == "released" and e.is_useful)
        return next(usable, None)

    @property
    def orders(self) -> Orders:
        """What the devices are told."""
        newest = max((entry.number for entry in self.finished), default=0)
        others = [e.number for e in self.versions if e.status != "released" and e.number <= newest]
        return Orders(newest=newest, withdrawn=others)

    def way_to(self, number: int, shard: int) -> list[Entry]:
        """Return a version and its ancestors, oldest first, as far as a device lacks them."""
        way: list[Entry] = []
        while number and number not in self.holds.get(shard, ()):
            way.insert(0, self.entry(number))
            number = way[0].base
        return way
