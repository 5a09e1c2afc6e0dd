"""What a setting is declared with: its type, when it applies, and its flags."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from thinwire_link.common import notation


class Flag(enum.Enum):
    """How the rest of thinwire treats a setting."""

    DEALING = enum.auto()
    """It takes effect when a federation's folders are written."""
    CHANGEABLE = enum.auto()
    """It may change when a run is resumed."""
    MOVABLE = enum.auto()
    """It is a path that may be given anew on resume. A hash checks the content."""
    INCIDENTAL = enum.auto()
    """Runs that differ only in such settings are repeats of one variant."""
    UNREPORTED = enum.auto()
    """A report leaves it out."""
    OF_ONE_START = enum.auto()
    """It says where one run takes place, so a federation does not keep it as a default."""
    INTERNAL = enum.auto()
    """thinwire sets it, and the manual does not show it."""


@dataclass(frozen=True)
class Applies:
    """A condition on the config, without which a setting would be ignored.

    A new run is then refused. A stored one only gets a note, as earlier releases accepted it.
    """

    text: str
    holds: Callable[[Any], bool]


class Needs(Applies):
    """A condition without which the config is invalid, even that of a stored run."""


class UsedWith(Applies):
    """A condition without which the run only gets a note, so that strategies are easy to swap."""


@dataclass(frozen=True)
class Replaces:
    """The setting takes the place of another, so only one of them may be given."""

    key: str


@dataclass(frozen=True)
class SetBySweep:
    """A sweep file may not give the setting, for this reason."""

    reason: str


def parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    """Accept a text that `parse` accepts. A built-in name is put in lower case."""

    def check(text: str) -> str:
        name, bracket, options = text.partition("(")
        if ":" not in name and not notation.is_path(text):
            text = name.rstrip().lower() + bracket + options
        parse(text)
        return text

    return AfterValidator(check)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def number_or(
    words: tuple[str, ...], wanted: str, fits: Callable[[float], bool]
) -> BeforeValidator:
    """Accept one of `words`, or a number that `fits`. `wanted` describes those numbers."""

    def check(value: Any) -> Any:
        if (word := str(value).lower()) in words:
            return word
        try:
            if fits(number := float(word)):
                return number
        except ValueError:
            pass
        raise ValueError(f"should be {', '.join(words)} or {wanted}, not {value!r}")

    return BeforeValidator(check)


def switch(value: Any) -> Any:
    """Read true and false as on and off."""
    return {"true": "on", "false": "off"}.get(str(value).lower(), value)


def joined(value: Any) -> Any:
    """Return a list as text with commas, because Flower's config values are scalars."""
    return ",".join(map(str, value)) if isinstance(value, list) else value


def shown(value: Any) -> str:
    """Return a setting's value as one would type it."""
    return str(value).lower() if isinstance(value, bool) else str(joined(value))


def items(text: str) -> list[str]:
    """Return the entries of a text with commas."""
    return [item.strip() for item in text.split(",") if item.strip()]


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
PositiveCount = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, lt=2**31)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, allow_inf_nan=False)]
PositiveAmount = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(le=1)]
PositiveShare = Annotated[Share, Field(gt=0)]
Listed = Annotated[str, BeforeValidator(lambda value: str(joined(value)))]
"""One value or several, as text."""
