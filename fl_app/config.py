"""The run config: every key, its default and its check."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from clients import model_choice, optimizers, partitions
from clients.data.named import canonical_name
from clients.data.scaling import ScalingName
from strategies import compression, notation, schedules
from strategies.errors import InputError

EVALUATIONS = ("self", "shared", "classes")


def _parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _number_or(
    words: tuple[str, ...], wanted: str, fits: Callable[[float], bool]
) -> BeforeValidator:
    def check(value: Any) -> Any:
        if (word := str(value).strip().lower()) in words:
            return word
        try:
            if fits(number := float(word)):
                return number
        except ValueError:
            pass
        raise ValueError(f"should be {', '.join(words)} or {wanted}, not {value!r}")

    return BeforeValidator(check)


def _switch(value: Any) -> Any:
    return {"true": "on", "false": "off"}.get(str(value).lower(), value)


def _joined(value: Any) -> Any:
    """Flower's values are scalars, so a list is kept as text with commas."""
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _evaluations(value: Any) -> str:
    text = str(_joined(value)).lower()
    names = _items({"true": "all", "on": "all", "false": "", "off": "", "none": ""}.get(text, text))
    if unknown := set(names) - {"all", *EVALUATIONS}:
        raise ValueError(f"should be all, none or some of {', '.join(EVALUATIONS)}, not {unknown}")
    return "all" if "all" in names else ",".join(names) or "none"


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
PositiveCount = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, lt=2**31)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, allow_inf_nan=False)]
CodecText = Annotated[str, _parsed_by(compression.parse)]


class Config(BaseModel):
    """A validated run config. Make one with `load_config`; docs/settings.md explains the keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    strategy: Literal["fedavg"] = "fedavg"
    num_server_rounds: PositiveCount = 30
    seed: Count = 0
    fraction_train: Annotated[Amount, Field(gt=0, le=1)] = 1.0
    schedule: Annotated[str, _parsed_by(schedules.parse)] = "random"
    round_timeout: Annotated[Amount, Field(gt=0)] = 3600.0

    dataset: Annotated[str, Field(min_length=1)] = "digits"
    input_scaling: ScalingName = "auto"
    partition: Annotated[str, _parsed_by(partitions.parse)] = "iid"
    shards: str = ""
    shared_indices: Annotated[str, BeforeValidator(_joined)] = ""
    shared_per_class: Count = 0
    rebalance: bool = False
    augment: bool = False

    model: Annotated[str, AfterValidator(model_choice.check_name)] = "auto"
    local_epochs: PositiveCount = 1
    local_steps: Count = 0
    batch_size: PositiveCount = 32
    optimizer: Annotated[str, _parsed_by(optimizers.parse)] = "sgd"
    optimizer_state: Literal["fresh", "kept"] = "fresh"
    learning_rate: Annotated[
        Literal["auto"] | float, _number_or(("auto",), "a number from 0", lambda x: 0 <= x < 1e38)
    ] = "auto"
    learning_rate_decay: Annotated[Amount, Field(gt=0, le=1)] = 1.0
    learning_rate_decay_steps: Count = 0
    clip_norm: Amount = 0.0
    clip_mode: Literal["tensor", "global"] = "tensor"
    threads: Annotated[Count, Field(le=1024)] = 1

    uplink: CodecText = "none"
    downlink: CodecText = "none"
    error_feedback: Annotated[
        Literal["auto", "on", "off"] | float,
        _number_or(("auto", "on", "off"), "a weight from 0 to 1", lambda x: 0 <= x <= 1),
        BeforeValidator(_switch),
    ] = "auto"
    record_rates: bool = False

    evaluate_every: Count = 1
    evaluate_last: PositiveCount = 1
    node_evaluation: Annotated[str, BeforeValidator(_evaluations)] = "all"
    target_accuracy: Annotated[Amount, Field(le=1)] = 0.0
    target_loss: Amount = 0.0
    patience: Count = 0
    validation_fraction: Annotated[Amount, Field(gt=0, lt=1)] = 0.1

    output_dir: str = ""
    base_dir: str = ""

    @model_validator(mode="after")
    def _one_way_to_shard(self) -> "Config":
        if self.shards and self.partition != Config.model_fields["partition"].default:
            raise ValueError("shards: it takes the place of partition; give only one of them")
        return self

    @property
    def rate(self) -> float:
        """The learning rate, which by default is the optimizer's own."""
        if self.learning_rate == "auto":
            return optimizers.parse(self.optimizer).default_rate
        return self.learning_rate

    @property
    def evaluations(self) -> list[str]:
        """The evaluations that each node makes."""
        chosen = _items(self.node_evaluation)
        return [name for name in EVALUATIONS if name in chosen or "all" in chosen]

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
        return [self.path(item) for item in _items(self.shared_indices)]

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
