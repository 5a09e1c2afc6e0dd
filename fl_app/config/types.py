"""The kinds of value that settings take, typed or as text."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    """Keep a text that `parse` accepts."""

    def check(text: str) -> str:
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
        if (word := str(value).strip().lower()) in words:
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
    """Flower's values are scalars, so a list is kept as text with commas."""
    return ",".join(map(str, value)) if isinstance(value, list) else value


def shown(value: Any) -> str:
    """Return a setting's value as one would type it."""
    return str(value).lower() if isinstance(value, bool) else str(joined(value))


def items(text: str) -> list[str]:
    """Return the entries of such a text."""
    return [item.strip() for item in text.split(",") if item.strip()]


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
PositiveCount = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, lt=2**31)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, allow_inf_nan=False)]
PositiveAmount = Annotated[Amount, Field(gt=0)]
Listed = Annotated[str, BeforeValidator(lambda value: str(joined(value)))]
"""One value or several, as text."""
