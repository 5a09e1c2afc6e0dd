"""The sweep file, and its expansion into runs."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_app.config import KEYS, marks, parse_config
from fl_app.config.types import Applies, Count, Needs, SetBySweep, items, shown
from simulations.settings import over_federation, overlaid, read_file
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

MAX_RUNS = 10_000
_LONGEST_NAME, _LONGEST_LABEL = 80, 200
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
                values["base"] = overlaid(beneath, _split_keys(base))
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
        base = overlaid(
            _split_keys(self.base), {"nodes": self.nodes} if self.nodes is not None else {}
        )
        base, variants = overlaid(base, overrides or {}), list(self._labelled())
        for label, times in Counter(label for label, _ in variants).items():
            if times > 1:
                raise InputError(f"two variants are called {label!r}")
        for key, mark in marks(SetBySweep):
            if key in base or any(key in own for _, own in variants):
                raise InputError(f"{key}: it has no place in a sweep; {mark.reason}")
        labels, settings = zip(*variants, strict=True)
        settings = _applied(base, settings, grid=_split_keys(self.grid))
        return [
            Planned(f"{name}seed{seed}", values | {"seed": seed, "label": label[:_LONGEST_LABEL]})
            for seed in self.seeds
            for name, label, values in zip(_folder_names(labels), labels, settings, strict=True)
        ]

    def _labelled(self) -> Iterator[tuple[str, Settings]]:
        for variant, values in itertools.product(
            self.variants or [{}], itertools.product(*self.grid.values())
        ):
            own = {key: value for key, value in variant.items() if key != "name"}
            point = dict(zip(self.grid, values, strict=True))
            words = [str(variant["name"])] if "name" in variant else _words(own)
            if clash := set(_split_keys(own)) & set(_split_keys(point)):
                raise InputError(f"{min(clash)}: it is both in the grid and in a variant")
            yield ", ".join([*words, *_words(point)]), _split_keys(own) | _split_keys(point)


def _applied(base: Settings, variants: Sequence[Settings], grid: Settings) -> tuple[Settings, ...]:
    """Return each variant on top of `base`, without the shared settings that do not apply to it.

    A setting that applies to no variant stays, so that the check of the runs refuses it.
    """
    whole = [overlaid(base, own) for own in variants]
    kept = [dict(values) for values in whole]
    for values, own in zip(kept, variants, strict=True):
        explicit = set(own) - set(grid)
        while keys := _unmet(values, Needs) - set(own) | _unmet(values, Applies) - explicit:
            for key in keys:
                del values[key]
    used = set().union(*kept)
    return tuple(
        {key: value for key, value in given.items() if key in values or key not in used}
        for given, values in zip(whole, kept, strict=True)
    )


def _unmet(values: Settings, kind: type[Applies]) -> set[str]:
    try:
        config = parse_config({k: v for k, v in over_federation(values).items() if k != "nodes"})
    except InputError:
        return set()  # The check of the run reports it, with the run's name.
    return set(config.unmet(kind)) & set(values)


def _split_keys(settings: Settings) -> Settings:
    """Split a key such as "uplink, downlink" into settings with the same value."""
    return {key: value for keys, value in settings.items() for key in items(keys)}


def _words(settings: Settings) -> list[str]:
    return [f"{'='.join(items(key))}={shown(value)}" for key, value in settings.items()]


def _folder_names(labels: Sequence[str]) -> list[str]:
    """A label that would not stay apart from others as a file's name gets a hash."""
    names = []
    for label in labels:
        name = re.sub(r"[^a-z0-9.]+", "-", label.lower()).strip("-.")
        if len(name) > _LONGEST_NAME or name in names or not label.isascii():
            digest = hashlib.sha256(label.encode()).hexdigest()[:8]
            name = f"{name[:_LONGEST_NAME]}-{digest}".lstrip("-")
        names.append(name)
    return [f"{name}-" if name else "" for name in names]
