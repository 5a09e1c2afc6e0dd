"""The run config: all settings together, their conflicts, and what follows from them."""

import json
import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from clients.data.named import canonical_name
from clients.data.source import DataOptions
from clients.models.choice import LATEST
from clients.privacy import DPSGD
from clients.privacy import parse as parse_privacy
from clients.shards import partitions
from fl_app.config import definitions as sections
from fl_app.config import privacy as privacy_rules
from fl_app.config.types import Applies, Flag, Needs, Replaces, UsedWith, items
from strategies import STRATEGIES
from strategies.base import NamedStrategy
from strategies.scheduling import schedules
from strategies.scheduling.schedule_file import ScheduleFile
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_Mark = TypeVar("_Mark")
_FORECAST_WINDOW = 24


class Config(  # Pydantic lists the fields of the last base first.
    sections.Files,
    sections.Fleet,
    sections.Evaluation,
    sections.Privacy,
    sections.Compression,
    sections.Training,
    sections.Tables,
    sections.Data,
    sections.TimeAndEnergy,
    sections.Faults,
    sections.Consensus,
    sections.ParameterServer,
    sections.Rounds,
):
    """A validated run config. Make one with `load_config`."""

    def given(self) -> list[str]:
        """Return the keys of the settings that are not at their defaults."""
        values = self.as_run_config()
        declared = Config.model_fields.values()
        return [str(field.alias) for field in declared if values[str(field.alias)] != field.default]

    def unmet(self, kind: type[Applies]) -> dict[str, str]:
        """Return the given settings with a condition of this kind that fails, and its text."""
        given = set(self.given())
        failed = [(k, rule) for k, rule in marks(kind) if k in given and not rule.holds(self)]
        return {key: next(rule.text for k, rule in failed if k == key) for key, _ in failed}

    def conflicts(self) -> Iterator[str]:
        """Yield a message for each combination of settings that no run can have."""
        given = set(self.given())
        for key, other in marks(Replaces):
            if {key, other.key} <= given:
                yield f"{key}: it takes the place of {other.key}; give only one of them"
        yield from (f"{key}: it needs {text}" for key, text in self.unmet(Needs).items())
        if self.validates and not self.validation_fraction:
            yield "validation-fraction: a target or patience needs it above 0"
        if self.model == LATEST and not self.start_model:
            yield "model: latest needs thinwire run --federation"
        yield from self.strategy_class.conflicts(self)
        yield from privacy_rules.conflicts(self)

    def changes_to(self, other: "Config") -> list[str]:
        """Return the keys by which `other` is another experiment, and so cannot resume this one.

        >>> load_config({"clip-mode": "global"}).changes_to(load_config({"seed": 1, "label": "x"}))
        ['seed']
        """
        ours, theirs = self.as_run_config(), other.as_run_config()
        ignored = set(self.unmet(Applies)) - set(other.given())
        return [k for k in KEYS if ours[k] != theirs[k] and k not in {*CHANGEABLE, *ignored}]

    def refuse_ignored(self, accepted: Collection[str] = ()) -> None:
        """Raise `InputError` for settings that the run would ignore, other than the `accepted`."""
        ignored = {k: text for k, text in self.unmet(Applies).items() if k not in accepted}
        if ignored:
            raise InputError("\n".join(f"{key}: it needs {text}" for key, text in ignored.items()))

    @property
    def unused(self) -> list[str]:
        """The keys that are set, and that this strategy accepts without using them."""
        return list(self.unmet(UsedWith))

    @property
    def strategy_class(self) -> type[NamedStrategy]:
        """The class that the setting `strategy` names."""
        return STRATEGIES[self.strategy]

    @property
    def own_models(self) -> bool:
        """Whether each node keeps a model of its own, and there is no global one."""
        return self.strategy_class.own_models

    @property
    def has_peers(self) -> bool:
        """Whether nodes exchange packets with their neighbours."""
        return self.strategy_class.has_peers

    @property
    def pools_samples(self) -> bool:
        """Whether nodes send their samples to the server."""
        return self.strategy_class.pools_samples

    @property
    def uses_codecs(self) -> bool:
        """Whether models cross a link, so that a codec can save bytes."""
        return self.strategy_class.aggregates or self.has_peers

    @property
    def is_remote(self) -> bool:
        """Whether the nodes are on other machines."""
        return bool(self.federation or self.ray_address)

    @property
    def nodes_stop(self) -> bool:
        """Whether `target-loss` is each node's own target, and not the server's."""
        return self.strategy_class.node_targets and bool(self.target_loss)

    @property
    def nodes_validate(self) -> bool:
        """Whether nodes need the validation samples."""
        return self.nodes_stop or (self.own_models and self.validates)

    @property
    def validates(self) -> bool:
        """Whether a stopping rule needs validation data."""
        return bool(self.target_accuracy or self.target_loss or self.patience)

    def parsed_schedule(self) -> schedules.Schedule:
        """Return the schedule. This reads its file, if it has one."""
        try:
            return schedules.parse(self.schedule, self.path(""))
        except InputError as error:
            raise InputError(f"schedule: {error}") from None

    def active(self, nodes: int) -> int:
        """Return how many of `nodes` train at a time, at most."""
        if isinstance(schedule := self.parsed_schedule(), ScheduleFile):
            return schedule.most_active
        return self.nominal_active(nodes)

    def nominal_active(self, nodes: int) -> int:
        """Return that number without reading a schedule's file, which only the server has."""
        return self.active_nodes or schedules.active_count(self.fraction_train, nodes)

    def synchronous_rounds(self, active: int, rounds: int | None = None) -> int:
        """Return how many rounds of `active` nodes have as many updates as the run, or `rounds`."""
        rounds = self.num_server_rounds if rounds is None else rounds
        return math.ceil(rounds * self.buffer_size / active) if self.asynchronous else rounds

    @property
    def dp_sgd(self) -> DPSGD | None:
        """What the setting `privacy` names."""
        return parse_privacy(self.privacy)

    @property
    def is_discreet(self) -> bool:
        """Whether nodes withhold their label counts, and the scores of their own samples."""
        return bool(self.dp_sgd or self.secure_aggregation)

    @property
    def evaluations(self) -> list[str]:
        """The evaluations that each node makes."""
        chosen = items(self.node_evaluation)
        if "all" in chosen:
            return ["shared"] if self.is_discreet else list(sections.EVALUATIONS)
        return [name for name in sections.EVALUATIONS if name in chosen]

    def tests_in(self, number: int) -> bool:
        """Whether a round is scored on the test set, even if the run does not stop there."""
        near_end = number > self.num_server_rounds - self.evaluate_last
        return near_end or bool(self.evaluate_every and number % self.evaluate_every == 0)

    @property
    def data_source(self) -> str:
        """The data set's name, or its absolute path."""
        return self._source(self.dataset)

    def _source(self, text: str) -> str:
        return canonical_name(text) or str(self.path(text))

    @property
    def horizons(self) -> tuple[int, ...]:
        """The numbers in the setting `horizon`. With 0 there are none."""
        return tuple(int(item) for item in items(str(self.horizon)) if item != "0")

    @property
    def window_rows(self) -> int:
        """The setting `window`, with what `auto` stands for. A user's model may expect one row."""
        if self.window != "auto":
            return self.window
        is_forecaster = (self.start_model or self.model) in ("auto", "forecaster")
        return _FORECAST_WINDOW if self.horizons and is_forecaster else 1

    def data_options(self, description: str = "") -> DataOptions:
        """Return the settings by which the data set is read, or a resumed run's `description`."""
        values = {
            f.name: getattr(self, f.name) for f in fields(DataOptions) if hasattr(self, f.name)
        }
        by_file = (partitions.Files(), partitions.Groups(key="file"))
        values["files_apart"] = partitions.parse(self.partition) in by_file
        values |= {key: tuple(items(values[key])) for key in ("target", "features", "ignore")}
        values["window"] = self.window_rows
        values["test_dataset"] = self.test_dataset and self._source(self.test_dataset)
        stored = json.loads(description or "{}")
        values["is_private"] = stored.get("is_private", bool(self.dp_sgd))
        return DataOptions(**values, description=description)

    @property
    def shared_files(self) -> list[Path]:
        """The index files that `shared-indices` lists."""
        return [self.path(item) for item in items(self.shared_indices)]

    def path(self, text: str) -> Path:
        """Return a path of this config as an absolute one."""
        return absolute(text, self.base_dir)

    def as_run_config(self) -> dict[str, Any]:
        """Return the keys and values as Flower takes them. A link with `compression` is empty."""
        values = self.model_dump(by_alias=True)
        return values | {key: "" for key in sections.LINKS if values[key] == self.compression}

    @property
    def codecs(self) -> dict[str, str]:
        """The codec of each link."""
        return {"uplink": self.uplink, "downlink": self.downlink}


def marks(kind: type[_Mark]) -> list[tuple[str, _Mark]]:
    """Return each annotation of exactly this class in the declarations, with its setting's key."""
    declared = Config.model_fields.values()
    return [(str(f.alias), mark) for f in declared for mark in f.metadata if type(mark) is kind]


def keys_with(*flags: Flag) -> tuple[str, ...]:
    """Return the keys of the settings that have any of these flags.

    >>> keys_with(Flag.MOVABLE)
    ('dataset', 'test-dataset', 'shards', 'federation')
    """
    return tuple(dict.fromkeys(key for key, flag in marks(Flag) if flag in flags))


KEYS = [str(field.alias) for field in Config.model_fields.values()]
PUBLIC_KEYS = [key for key in KEYS if key not in keys_with(Flag.INTERNAL)]
CHANGEABLE = keys_with(Flag.CHANGEABLE, Flag.MOVABLE, Flag.INTERNAL)
INCIDENTAL = keys_with(Flag.INCIDENTAL, Flag.INTERNAL)
UNREPORTED = keys_with(Flag.UNREPORTED, Flag.INTERNAL)


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings with others on top of them."""
    values = dict(below)
    for key, other in marks(Replaces):  # Either one above displaces the other below.
        for given, displaced in ((key, other.key), (other.key, key)):
            if given in above:
                values.pop(displaced, None)
    if "compression" in above and all(map(values.get, sections.LINKS)):  # It would have no effect.
        values |= dict.fromkeys(sections.LINKS, "")
    return values | dict(above)


def absolute(text: str, base_dir: str) -> Path:
    """Return `text` as a path from `base_dir`, or from the working directory without one."""
    return (Path(base_dir).expanduser() / Path(text).expanduser()).absolute()


def parse_config(values: Mapping[str, Any]) -> Config:
    """Validate each of `values` alone, and make the user's modules in `base-dir` importable."""
    if unknown := [key for key in values if key not in KEYS]:
        lines = [f"{key}: unknown key{notation.suggestion(key, PUBLIC_KEYS)}" for key in unknown]
        raise InputError("\n".join(lines))
    base_dir = str(absolute("", str(values.get("base-dir", ""))))
    if base_dir not in sys.path:
        sys.path.append(base_dir)  # Last, so that a user's file hides no library.
    try:
        return Config.model_validate({**values, "base-dir": base_dir})
    except ValidationError as error:
        raise InputError("\n".join(notation.complaints(error))) from None


def load_config(values: Mapping[str, Any]) -> Config:
    """Return the config with these keys and values, or raise `InputError` with every problem.

    >>> load_config({"strategy": " Consensus", "seed": "3"}).has_peers
    True
    """
    config = parse_config(values)
    if problems := list(config.conflicts()):
        raise InputError("\n".join(problems))
    return config
