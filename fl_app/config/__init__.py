"""The run config: all settings together, their conflicts, and what follows from them."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import (
    ValidationError,
    model_validator,
)

from clients.data.named import canonical_name
from clients.training import optimizers
from fl_app.config.definitions import (
    EVALUATIONS,
    Compression,
    Consensus,
    Data,
    Evaluation,
    Faults,
    Files,
    ParameterServer,
    Rounds,
    TimeAndEnergy,
    Training,
)
from fl_app.config.types import items
from strategies import aggregation as aggregations
from strategies.scheduling import schedules
from strategies.scheduling.schedule_file import ScheduleFile
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_ONLY_FOR = {
    ("parameter-server",): ("server_step", "asynchronous"),
    ("parameter-server", "consensus"): ("hand_over",),
    ("fedavg", "parameter-server"): ("aggregation", "delayed_nodes"),
    ("fedavg", "parameter-server", "consensus", "local"): ("bad_nodes", "drop_out_rate"),
}
"""Settings that another strategy would pass over, to the harm of an experiment."""
_CODECS = ("uplink", "downlink")
_CONSENSUS = (
    *("topology", "mixing", "consensus_step", "max_lag", "gradient_exchange"),
    *("link_loss", "message_loss", "peer_links"),
)
_ASYNCHRONOUS = ("buffer_size", "staleness_discount", "max_staleness", "delay_compensation")


class Config(
    Files,
    Evaluation,
    Compression,
    Training,
    Data,
    TimeAndEnergy,
    Faults,
    Consensus,
    ParameterServer,
    Rounds,
):
    """A validated run config. Make one with `load_config`."""

    @model_validator(mode="after")
    def _consistent(self) -> "Config":
        if problems := list(self._conflicts()):
            raise ValueError("\n".join(problems))
        return self

    def _given(self, *names: str) -> list[str]:
        """Return the keys of those settings that are not at their defaults."""
        fields = Config.model_fields
        return [str(fields[n].alias) for n in names if getattr(self, n) != fields[n].default]

    def _conflicts(self) -> Iterator[str]:
        for name, other in (
            ("shards", "partition"),
            ("active_nodes", "fraction_train"),
            ("federation", "ray_address"),
        ):
            if len(keys := self._given(name, other)) == 2:
                yield f"{keys[0]}: it takes the place of {keys[1]}; give only one of them"
        for strategies, names in _ONLY_FOR.items():
            for key in self._given(*names) if self.strategy not in strategies else ():
                yield f"{key}: it needs strategy={' or '.join(strategies)}"
        if self.max_lag and self.gradient_exchange in ("on", "four-stage"):
            yield "gradient-exchange: its four stages need max-lag=0; choose two-stage"
        if self.resume and not self.output_dir:
            yield "resume: it needs the run's folder as output-dir"
        if self.hand_over and not self.target_loss:
            yield "hand-over: it needs a target-loss"
        if not self.asynchronous:
            for key in self._given(*_ASYNCHRONOUS):
                yield f"{key}: it needs asynchronous=true"
        elif self.delayed_nodes:
            yield "delayed-nodes: it is for synchronous rounds; give node-speeds instead"
        elif self.buffer_size < 3 and isinstance(
            aggregations.parse(self.aggregation), aggregations.Median | aggregations.TrimmedMean
        ):
            yield "aggregation: it works within the buffer, so it needs a buffer-size of 3 or more"

    @property
    def unused(self) -> list[str]:
        """The keys that are set, and that this strategy has no use for."""
        codecs = {"consensus": ("downlink",), "local": _CODECS, "centralized": _CODECS}
        peers = () if self.strategy == "consensus" else _CONSENSUS
        return self._given(*codecs.get(self.strategy, ()), *peers)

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
        return self.set_active(nodes)

    def set_active(self, nodes: int) -> int:
        """Return that number without reading a schedule's file, which only the server has."""
        return self.active_nodes or schedules.active_count(self.fraction_train, nodes)

    def turns(self, active: int) -> int:
        """Return how many rounds of `active` nodes have as many updates as this run."""
        if not self.asynchronous:
            return self.num_server_rounds
        return math.ceil(self.num_server_rounds * self.buffer_size / active)

    @property
    def nodes_stop(self) -> bool:
        """Whether `target-loss` is each node's own target, and not the server's."""
        return self.strategy not in ("fedavg", "centralized") and bool(self.target_loss)

    @property
    def nodes_validate(self) -> bool:
        """Whether nodes need the validation samples."""
        return self.nodes_stop or (self.own_models and self.validates)

    @property
    def own_models(self) -> bool:
        """Whether each node keeps a model of its own, and there is no global one."""
        return self.strategy in ("consensus", "local")

    @property
    def has_peers(self) -> bool:
        """Whether nodes exchange packets with their neighbours."""
        return self.strategy == "consensus"

    @property
    def pools_samples(self) -> bool:
        """Whether nodes send their samples to the server."""
        return self.strategy == "centralized"

    @property
    def uses_codecs(self) -> bool:
        """Whether models cross a link, so that a codec can save bytes."""
        return self.strategy not in ("centralized", "local")

    @property
    def rate(self) -> float:
        """The learning rate, which by default is the optimizer's own."""
        if self.learning_rate == "auto":
            return optimizers.parse(self.optimizer).default_rate
        return self.learning_rate

    @property
    def evaluations(self) -> list[str]:
        """The evaluations that each node makes."""
        chosen = items(self.node_evaluation)
        return [name for name in EVALUATIONS if name in chosen or "all" in chosen]

    def tests_in(self, number: int) -> bool:
        """Whether a round is scored on the test set, even if the run does not stop there."""
        near_end = number > self.num_server_rounds - self.evaluate_last
        return near_end or bool(self.evaluate_every and number % self.evaluate_every == 0)

    @property
    def validates(self) -> bool:
        """Whether a stopping rule needs validation data."""
        return bool(self.target_accuracy or self.target_loss or self.patience)

    @property
    def data_source(self) -> str:
        """The data set's name, or its absolute path."""
        return canonical_name(self.dataset) or str(self.path(self.dataset))

    @property
    def shared_files(self) -> list[Path]:
        """The index files that `shared-indices` lists."""
        return [self.path(item) for item in items(self.shared_indices)]

    def path(self, text: str) -> Path:
        """Return a path of this config as an absolute one."""
        return absolute(text, self.base_dir)

    def as_run_config(self) -> dict[str, Any]:
        """Return the keys and values as Flower takes them."""
        return self.model_dump(by_alias=True)


KEYS = [str(field.alias) for field in Config.model_fields.values()]


def absolute(text: str, base_dir: str) -> Path:
    """Return `text` as a path from `base_dir`, or from the working directory without one."""
    return (Path(base_dir).expanduser() / Path(text).expanduser()).absolute()


def load_config(values: Mapping[str, Any]) -> Config:
    """Validate `values`, and make the user's modules in `base-dir` importable."""
    if unknown := [key for key in values if key not in KEYS]:
        lines = [f"{key}: unknown key{notation.suggestion(key, KEYS)}" for key in unknown]
        raise InputError("\n".join(lines))
    base_dir = str(absolute("", str(values.get("base-dir", ""))))
    if base_dir not in sys.path:
        sys.path.append(base_dir)  # Last, so that a user's file hides no library.
    try:
        return Config.model_validate({**values, "base-dir": base_dir})
    except ValidationError as error:
        raise InputError("\n".join(notation.complaints(error))) from None
