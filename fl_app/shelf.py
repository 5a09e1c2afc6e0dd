"""The versions of each model that a device keeps, and which of them it uses.

    models/NAME/7/            a version: `version.json`, `task.json`, `model.keras` and `shared.npz`
    models/NAME/orders.json   which versions the server has released

The model in use follows from those two, so it changes in one step, when the orders are replaced.
This module loads neither Flower nor NumPy, since `thinwire device` uses it.
"""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import BaseModel, Field, StringConstraints, TypeAdapter

from fl_app import atomic

DEFAULT_NAME = "default"
NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,39}$"
MODELS = "models"
MODEL = "model.keras"
TASK = "task.json"
"""The task, and for a table its columns: what turns new data into predictions."""
ALARMS = "alarms.json"
"""Of a reconstruction: what is normal for each node."""
SHARED = "shared.npz"
"""The shared weights, from which a later run can go on."""
KEPT_TAKEN = 4
"""Besides a new version, a device keeps so many of those that it has taken."""
KEPT_NEWEST = 2
_VERSION, _ORDERS = "version.json", "orders.json"

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
Choice = Literal["baseline", "previous", "shared", "personal"]


class Orders(BaseModel, frozen=True):
    """The versions that devices may use: up to the `newest`, but no `withdrawn` one."""

    newest: Number = 0
    withdrawn: list[Number] = []

    def allow(self, number: int) -> bool:
        """Whether a version is released."""
        return number <= self.newest and number not in self.withdrawn


ORDERS_BY_NAME = TypeAdapter(dict[Name, Orders])


class Verdict(BaseModel, frozen=True, allow_inf_nan=False):
    """A node's scores on its own held-out samples, and the model that it `uses`."""

    uses: Choice
    samples: Number = 0
    baseline: float | None = None
    previous: float | None = None
    shared: float | None = None
    personal: float | None = None

    @property
    def score(self) -> float | None:
        """That of the model in use."""
        found: float | None = getattr(self, self.uses)
        return found


class Version(BaseModel, frozen=True):
    """What a device knows of a version. Number 0 is a model from a release without versions."""

    format: Literal[1] = 1
    number: Number
    verdict: Verdict
    compared_with: Number | None = None
    """The version that has the verdict's `previous` score."""
    metric: str = ""
    recipe: str = ""
    """A hash of the architecture and its scale. Only weights differ under the same hash."""
    is_exact: bool = False
    """Whether `SHARED` has the server's weights, bit for bit."""
    is_discreet: bool = False
    """Whether its run withheld what devices measure on their samples."""
    trained_until: float | None = None
    """The time of the newest row that it has trained on."""
    means: list[float] = []
    deviations: list[float] = []
    """Of each feature, in the rows that it has trained on."""

    @property
    def is_taken(self) -> bool:
        """Whether it replaced the model before it."""
        return self.verdict.uses != "previous"


@dataclass(frozen=True)
class Shelf:
    """The versions of one model in a device's folder."""

    device: Path
    name: str = DEFAULT_NAME

    @classmethod
    def all_of(cls, device: Path) -> list["Shelf"]:
        """Return the shelf of each name that a device has."""
        return [cls(device, path.name) for path in sorted(device.glob(f"{MODELS}/*/"))]

    @classmethod
    def named(cls, device: Path, name: str | None) -> "Shelf":
        """Return a name's shelf. Without a name, that is the default one, or else the only one."""
        shelves = cls.all_of(device)
        if name is None and len(shelves) == 1 and not (device / MODEL).exists():
            return shelves[0]
        return cls(device, (name or DEFAULT_NAME).lower())

    def other_names(self) -> str:
        """Return what to tell a user who has asked for a model that is not here."""
        names = ", ".join(shelf.name for shelf in self.all_of(self.device) if shelf.in_use())
        return f"name one of {names}" if names else "it gets one when a run finishes"

    def folder_in_use(self) -> Path | None:
        """Return where the files of the model in use are, if there is one."""
        if used := self.in_use():
            return self.folder(used.number)
        return self.device if self.name == DEFAULT_NAME and (self.device / MODEL).exists() else None

    @property
    def _path(self) -> Path:
        return self.device / MODELS / self.name

    def folder(self, number: int) -> Path:
        """Return where a version's files are."""
        return self._path / str(number)

    def versions(self) -> list[Version]:
        """Return the versions that are whole, oldest first."""
        found = []
        for path in self._path.glob(f"[0-9]*/{_VERSION}"):
            with suppress(OSError, ValueError):  # It may just have been deleted.
                found.append(Version.model_validate_json(path.read_bytes()))
        return sorted(found, key=lambda version: version.number)

    def orders(self) -> Orders:
        """Return the server's last orders."""
        path = self._path / _ORDERS
        return Orders.model_validate_json(path.read_bytes()) if path.exists() else Orders()

    def in_use(self) -> Version | None:
        """Return the newest released version that was taken. A rollback never leaves none."""
        orders = self.orders()
        taken = [v for v in self.versions() if v.is_taken and v.number <= orders.newest]
        allowed = [version for version in taken if orders.allow(version.number)]
        return allowed[-1] if allowed else next(iter(taken), None)

    @contextmanager
    def adding(self, version: Version) -> Iterator[Path]:
        """Give a folder for a version's files. The version is not used before orders release it."""
        draft = self._path / ".draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        (draft / _VERSION).write_text(version.model_dump_json(indent=2))
        for path in [*draft.iterdir(), draft]:
            atomic.flush(path)
        shutil.rmtree(self.folder(version.number), ignore_errors=True)
        draft.replace(self.folder(version.number))
        atomic.flush(self._path)

    def adopt(self) -> None:
        """Keep a `model.keras` from a release without versions, as version 0."""
        if self.name == DEFAULT_NAME and (self.device / MODEL).exists() and not self.versions():
            with self.adding(Version(number=0, verdict=Verdict(uses="shared"))) as draft:
                for name in (MODEL, TASK):
                    shutil.copyfile(self.device / name, draft / name)

    def obey(self, orders: Orders) -> None:
        """Switch to the version that the orders lead to."""
        if not self._path.is_dir():
            return
        with FileLock(self._path / ".lock"):
            if orders != self.orders():
                with atomic.replacing(self._path / _ORDERS) as draft:
                    draft.write_text(orders.model_dump_json())
            if self.name == DEFAULT_NAME and (used := self.in_use()):
                self._copy_to_top(self.folder(used.number))

    def _copy_to_top(self, folder: Path) -> None:
        for name in (MODEL, ALARMS):
            source = folder / name
            copy = self.device / name
            if not source.exists():
                copy.unlink(missing_ok=True)
            elif not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
                with atomic.replacing(copy) as draft:
                    shutil.copyfile(source, draft)

    def prune(self, needed: int) -> None:
        """Delete all versions but the newest, the last ones taken, and the one `needed`."""
        versions = self.versions()
        orders = self.orders()
        taken = [v for v in versions if v.is_taken and orders.allow(v.number)]
        kept = [*taken[-KEPT_TAKEN:], *versions[-KEPT_NEWEST:], self.in_use()]
        numbers = {needed, *(version.number for version in kept if version)}
        for folder in set(self._path.glob("[0-9]*")) - set(map(self.folder, numbers)):
            (folder / _VERSION).unlink(missing_ok=True)
            shutil.rmtree(folder)
