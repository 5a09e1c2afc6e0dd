"""A sweep as it is written down, and the runs that it stands for."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_app.config import KEYS
from fl_app.config.types import Count, items, shown
from simulations.settings import overlaid, read_file
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

MAX_RUNS = 10_000
_LONGEST_NAME, _LONGEST_LABEL = 80, 200
_OF_THE_SWEEP = {
    "seed": "list them under seeds",
    "output-dir": "each run gets a folder of its own",
    "resume": "runs are resumed by themselves",
    "series": "the sweep sets it",
}
Settings = dict[str, Any]


@dataclass(frozen=True)
class Planned:
    """One run: the name of its folder, and its settings."""

    name: str
    settings: Settings


class Sweep(BaseModel):
    """Every variant, with every combination of the grid, with every seed, on top of `base`.

    >>> sweep = Sweep.of({"seeds": [0, 1], "grid": {"uplink, downlink": ["sign"]}})
    >>> [(run.name, run.settings["downlink"]) for run in sweep.runs()]
    [('uplink-downlink-sign-seed0', 'sign'), ('uplink-downlink-sign-seed1', 'sign')]
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    nodes: Any = None
    seeds: Annotated[list[Count], Field(min_length=1)] = [0]
    base: Settings = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    variants: list[Settings] = []

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Sweep":
        """Check a sweep's form. Its settings are checked with its runs."""
        for key in (key for key in values if key not in cls.model_fields):
            known = [*cls.model_fields, "extends"]
            hint = "; a setting belongs under [base]" if key in KEYS and key != "seed" else ""
            raise InputError(f"{key}: unknown key{hint or notation.suggestion(key, known)}")
        for key, listed in values["grid"].items() if isinstance(values.get("grid"), dict) else ():
            if not (isinstance(listed, list) and listed):
                raise InputError(f"grid: {key}: it needs a list of values, in square brackets")
        try:
            sweep = cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(notation.complaints(error))) from None
        if len(set(sweep.seeds)) < len(sweep.seeds):
            raise InputError("seeds: a seed is given twice, which would count one run double")
        return sweep

    @classmethod
    def read(cls, path: Path, extends: Path | None = None) -> "Sweep":
        """Read a file. `extends`, here or there, is a file of settings that lie under `base`."""
        values = read_file(path)
        if not values:
            raise InputError(f"{path} is empty; a sweep has a [base], and a [grid] or variants")
        named = values.pop("extends", None)
        try:
            if (extends or named) and isinstance(base := values.get("base", {}), dict):
                beneath = read_file(extends or path.parent / str(named))
                values["base"] = overlaid(beneath, _untied(base))
            return cls.of(values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def runs(self, overrides: Mapping[str, Any] | None = None) -> list[Planned]:
        """Return the runs, seed by seed. `overrides` change the base."""
        count = (
            len(self.seeds) * max(len(self.variants), 1) * math.prod(map(len, self.grid.values()))
        )
        if count > MAX_RUNS:
            raise InputError(f"the sweep has {count} runs; the limit is {MAX_RUNS}")
        base = overlaid(_untied(self.base), {"nodes": self.nodes} if self.nodes is not None else {})
        base, variants = overlaid(base, overrides or {}), list(self._labelled())
        for label, times in Counter(label for label, _ in variants).items():
            if times > 1:
                raise InputError(f"two variants are called {label!r}")
        for key in {key for _, own in variants for key in (*own, *base)} & set(_OF_THE_SWEEP):
            raise InputError(f"{key}: it has no place in a sweep; {_OF_THE_SWEEP[key]}")
        names = _folder_names([label for label, _ in variants])
        return [
            Planned(
                f"{name}seed{seed}",
                overlaid(base, own) | {"seed": seed, "label": label[:_LONGEST_LABEL]},
            )
            for seed in self.seeds
            for name, (label, own) in zip(names, variants, strict=True)
        ]

    def _labelled(self) -> Iterator[tuple[str, Settings]]:
        for variant, values in itertools.product(
            self.variants or [{}], itertools.product(*self.grid.values())
        ):
            own = {key: value for key, value in variant.items() if key != "name"}
            point = dict(zip(self.grid, values, strict=True))
            words = [str(variant["name"])] if "name" in variant else _words(own)
            if clash := set(_untied(own)) & set(_untied(point)):
                raise InputError(f"{min(clash)}: it is both in the grid and in a variant")
            yield ", ".join([*words, *_words(point)]), _untied(own) | _untied(point)


def _untied(settings: Settings) -> Settings:
    """A key such as "uplink, downlink" gives several settings the same value."""
    return {key: value for keys, value in settings.items() for key in items(keys)}


def _words(settings: Settings) -> list[str]:
    return [f"{'='.join(items(key))}={shown(value)}" for key, value in settings.items()]


def _folder_names(labels: list[str]) -> list[str]:
    """A label that would not stay apart from others as a file's name gets a hash."""
    names = []
    for label in labels:
        name = re.sub(r"[^a-z0-9.]+", "-", label.lower()).strip("-.")
        if len(name) > _LONGEST_NAME or name in names or not label.isascii():
            digest = hashlib.sha256(label.encode()).hexdigest()[:8]
            name = f"{name[:_LONGEST_NAME]}-{digest}".lstrip("-")
        names.append(name)
    return [f"{name}-" if name else "" for name in names]
