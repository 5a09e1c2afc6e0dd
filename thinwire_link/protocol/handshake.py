"""The handshake: what a server tells a node once, so that the node needs no settings itself."""

import math
import zlib
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from thinwire_link.codecs.catalog import parse_built_in, spell
from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.context import MAX_MEMORY
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, PayloadError, one_line
from thinwire_link.common.records import Weights
from thinwire_link.protocol.link import Link, ReplyKind

MAX_VALUES = 2**40
_AS_IN_THE_LINK = ("error_feedback", "seed", "rounds", "record_rates", "statistics", "replies")
_Count = Annotated[int, Field(ge=0, le=MAX_VALUES)]
_Dtype = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]


class Handshake(BaseModel):
    """A link's settings, each array's dtype and shape, and the model's key in a message.

    A codec that is not built in has no text here: no node imports a module on a server's word.
    """

    model_config = ConfigDict(frozen=True, strict=True)

    uplink: str | None
    downlink: str | None
    error_feedback: Literal["auto", "on", "off"] | Annotated[float, Field(ge=0, le=1)]
    exact: list[str]
    frozen: list[str]
    seed: Annotated[int, Field(ge=0, lt=2**64)]
    rounds: _Count
    record_rates: bool
    key: str
    layout: dict[str, tuple[_Dtype, Annotated[tuple[_Count, ...], Field(max_length=32)]]]
    statistics: tuple[tuple[str, str], ...] = ()
    replies: ReplyKind = "models"
    app_dtypes: dict[str, _Dtype] | None = None
    """Only for a user's app, whose replies are cast: the `dtypes` of `app_arrays`."""

    @classmethod
    def of(
        cls, link: Link, model: Weights, key: str, app_dtypes: dict[str, str] | None = None
    ) -> "Handshake":
        """Return the handshake for a link, and for a model under `key`."""
        return cls(
            uplink=spell(link.uplink),
            downlink=spell(link.downlink),
            exact=sorted(link.layout.exact),
            frozen=sorted(link.frozen),
            key=key,
            app_dtypes=app_dtypes,
            layout={name: (array.dtype.name, array.shape) for name, array in model.items()},
            **{name: getattr(link, name) for name in _AS_IN_THE_LINK},
        )

    def to_bytes(self) -> bytes:
        """Return it as JSON, compressed by zlib."""
        return zlib.compress(self.model_dump_json(exclude_defaults=True).encode(), 9)

    @classmethod
    @lru_cache(maxsize=1)
    def from_bytes(cls, data: bytes) -> "Handshake":
        """Read an untrusted handshake. In frames of format 2, it may be plain JSON."""
        try:
            text = data if data[:1] == b"{" else zlib.decompressobj().decompress(data, MAX_MEMORY)
            found = cls.model_validate_json(text)
        except zlib.error:
            raise PayloadError("the link's settings are unusable: they are damaged") from None
        except ValidationError as error:
            problem = one_line(notation.complaints(error)[0], 200)
            raise PayloadError(f"the link's settings are unusable: {problem}") from None
        sizes = (math.prod(n or 1 for n in shape) for _, shape in found.layout.values())
        if sum(sizes) > MAX_VALUES:
            raise PayloadError(f"the model has over {MAX_VALUES} values")
        kinds = [[found.layout.get(name, ("", ())) for name in pair] for pair in found.statistics]
        if any(a[1] != b[1] or "float" not in a[0] or "float" not in b[0] for a, b in kinds):
            raise PayloadError("the link's settings are unusable: the statistics are no pairs")
        for name, dtype in (found.app_dtypes or {}).items():
            on_link = found.layout.get(name)
            if not on_link or np.dtype(dtype).itemsize != np.dtype(on_link[0]).itemsize:
                raise PayloadError("the link's settings are unusable: a dtype has the wrong size")
        return found

    def like(self) -> Weights:
        """Return arrays of the model's shapes and dtypes, which take no memory."""
        pairs = self.layout.items()
        return {name: np.broadcast_to(np.zeros((), dtype), shape) for name, (dtype, shape) in pairs}

    def link(self, own: Link | None) -> Link:
        """Return the link, with the codecs that are not built in from the node's `own`."""
        return Link(
            uplink=_codec("uplink", self.uplink, own),
            downlink=_codec("downlink", self.downlink, own),
            exact=frozenset(self.exact),
            frozen=frozenset(self.frozen),
            **{name: getattr(self, name) for name in _AS_IN_THE_LINK},
        )


def _codec(direction: str, text: str | None, own: Link | None) -> Codec:
    if text is not None:
        return parse_built_in(text)
    if own is None:
        raise InputError(f"the {direction}'s codec is not built in: give CompressionMod a Link")
    codec: Codec = getattr(own, direction)
    return codec
