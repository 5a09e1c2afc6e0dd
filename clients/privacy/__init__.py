"""Differential privacy for each training sample: DP-SGD (Abadi et al., 2016) and its accounting."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.common import notation
from thinwire_link.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DPSGD:
    """`dp-sgd`: all that a node trains is (ε, δ)-private for replacing a sample, or a table's row.

    Args:
        epsilon: The most that a node spends.
        delta: δ, which should be well below one over a node's samples.
        clip: The largest norm of one sample's gradient.
        rounds: The rounds that each node spreads its budget over. 0 takes them from the run.
        noise: `secret`, or `seed` for noise that repeats, and so protects nothing.
    """

    epsilon: Annotated[float, Field(ge=0.02, le=1e4, strict=True)] = 8.0
    delta: Annotated[float, Field(ge=1e-12, lt=1, strict=True)] = 1e-5
    clip: Annotated[float, Field(ge=1e-12, le=1e12, strict=True)] = 1.0
    rounds: Annotated[int, Field(ge=0, le=10**9, strict=True)] = 0
    noise: Literal["secret", "seed"] = "secret"

    def __str__(self) -> str:
        return f"dp-sgd(epsilon={self.epsilon:g}, delta={self.delta:g})"


def parse(text: str) -> DPSGD | None:
    """Return what the setting `privacy` names. No module of a user's can stand in for it.

    >>> parse("dp-sgd(epsilon=3)"), parse("none")
    (DPSGD(epsilon=3.0, delta=1e-05, clip=1.0, rounds=0, noise='secret'), None)
    """
    if notation.names_a_module(text):
        raise InputError("choose from dp-sgd, none")
    found: DPSGD | None = notation.build(text, {"none": lambda: None, "dp-sgd": DPSGD})
    return found
