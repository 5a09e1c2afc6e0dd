"""What a device tells its server between runs, for `thinwire status`. It needs no NumPy."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field

from fl_app import atomic
from fl_app.federation.pipe import STATE
from fl_app.shelf import Choice, Name, Number, Shelf

HEALTH = f"{STATE}/health.json"
MOST_DRIFTED = 5
MOST_NAMES = 100
_Text = Annotated[str, Field(max_length=200)]


class Health(BaseModel, frozen=True):
    """What a device has found in the newest rows of its log."""

    rows_left_out: Number = 0
    bad_cells: Number = 0
    """Cells with a word or a code in place of a reading."""
    drifted: Annotated[list[_Text], Field(max_length=MOST_DRIFTED)] = []
    """The columns that have moved away from what a model in use was trained on."""
    trouble: _Text = ""

    def write(self, device: Path) -> None:
        """Store it in a device's folder."""
        (device / STATE).mkdir(exist_ok=True)
        with atomic.replacing(device / HEALTH) as draft:
            draft.write_text(self.model_dump_json(), "utf-8")


class InUse(BaseModel, frozen=True, allow_inf_nan=False):
    """The version of a model that a device uses, and its latest score there."""

    version: Number
    uses: Choice
    metric: _Text = ""
    score: float | None = None


class DeviceReport(BaseModel, frozen=True):
    """A device's models in use, by name, and its health."""

    models: Annotated[dict[Name, InUse], Field(max_length=MOST_NAMES)] = {}
    health: Health = Health()

    @classmethod
    def of(cls, device: Path) -> Self:
        """Read a device's folder. One that keeps a private run's model tells only its trouble."""
        health = Health()
        with suppress(OSError, ValueError):
            health = Health.model_validate_json((device / HEALTH).read_bytes())
        models = {}
        for shelf in Shelf.all_of(device)[:MOST_NAMES]:
            versions = shelf.versions()
            if any(version.is_discreet for version in versions):
                health = Health(trouble=health.trouble)
            elif used := shelf.in_use():
                later = [v.verdict.previous for v in versions if v.compared_with == used.number]
                score = [used.verdict.score, *later][-1]
                models[shelf.name] = InUse(
                    version=used.number,
                    uses=used.verdict.uses,
                    metric=versions[-1].metric,
                    score=score,
                )
        return cls(models=models, health=health)
