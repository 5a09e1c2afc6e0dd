"""What a link tells a codec about a message, and the optional methods that a codec can offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError

MAX_MEMORY = 1 << 24
"""The longest that a codec's memory may be, in bytes."""


@dataclass(frozen=True, kw_only=True)
class CodecContext:
    """What is known of a message beside its arrays. The defaults are for a codec without a link."""

    memory: bytes = b""
    """Both ends: the state that the downlink's codec has built from all earlier messages."""
    server_round: int = 1
    """The sender: this round, from 1."""
    rounds: int = 0
    """The sender: the rounds of the run, or 0 if the link was not told."""
    patience: int = 0
    """The sender: the rounds without a better score that end the run, or 0."""
    among_peers: bool = False
    """The sender: whether it is a device of a consensus."""
    budget: int = 0
    """The sender, under `auto`: the bytes that the codec is to fill, beside the overhead."""
    allowance: int = 0
    """The sender, under `auto`: the longest frame that the devices can afford, or 0 for any."""
    overhead: int = 0
    """The sender: the bytes of the frame that are not the codec's."""
    model_bytes: int = 0
    """The sender: the raw size of the model without frozen arrays, or 0 if the arrays are all."""
    on_link: bool = False
    """The sender: whether the arrays are a change of a model in training."""
    change: Sequence[NDArray] = ()
    """The sender, on a link: this round's change, to which the arrays add the residual."""
    assisted: bool = False
    """The sender: whether the receiver expects to have `side`."""
    curvature: Sequence[NDArray] | None = None
    """The sender, if the codec `uses_curvature`: how much an error in each value matters."""
    side: Sequence[NDArray] | None = None
    """The receiver, if the codec is `Assisted`: the side information, a guess of the arrays."""


@runtime_checkable
class ContextAware(Protocol):
    """A codec that reads the `CodecContext` of each message."""

    def given(self, context: CodecContext) -> Self:
        """Return the codec for one message."""


@runtime_checkable
class Remembering(Protocol):
    """A codec that predicts a message from earlier ones. The link stores its `memory`."""

    def decode_and_remember(
        self, payload: bytes, like: Sequence[NDArray], seed: int
    ) -> tuple[list[NDArray], bytes]:
        """Return what `decode` does, and the memory that follows this payload."""


@runtime_checkable
class Bounded(Protocol):
    """A codec with a limit on its payload, which may be too small for a model."""

    def check_fits(self, like: Sequence[NDArray]) -> None:
        """Raise `InputError`, with the setting that would work, if no payload can be made."""


@runtime_checkable
class Assisted(Protocol):
    """A codec whose receiver uses side information: the mean of the updates decoded before."""

    def unassisted_senders(self, senders: int) -> int:
        """Return how many of a round's senders, the first ones, code without it. At least 1."""


class WrongDecodeError(PayloadError):
    """The side information was missing or too far off. An unassisted payload would decode."""
