"""The table of built-in codecs, and the parsing of a codec's text."""

import dataclasses
from collections.abc import Callable

from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.dithering import QSGD, Dithered, Nested
from thinwire_link.codecs.floats import Float16, Uncompressed
from thinwire_link.codecs.lowrank.budget import Auto, Budget, LowRank
from thinwire_link.codecs.qcs import QCS
from thinwire_link.codecs.scalefit import SGQ, LossAware, OneBit, ScaleFit, Sign
from thinwire_link.codecs.sparse import Ternary, TopK
from thinwire_link.codecs.summable import Summable
from thinwire_link.codecs.uniform import Uniform
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

CODECS: dict[str, Callable[..., Codec]] = {
    "none": Uncompressed,
    "float16": Float16,
    "uniform": Uniform,
    "topk": TopK,
    "onebit": OneBit,
    "sign": Sign,
    "qsgd": QSGD,
    "dithered": Dithered,
    "nested": Nested,
    "qcs": QCS,
    "scalefit": ScaleFit,
    "lossaware": LossAware,
    "sgq": SGQ,
    "ternary": Ternary,
    "lowrank": LowRank,
    "budget": Budget,
    "auto": Auto,
    "summable": Summable,
}


def parse(text: str) -> Codec:
    """Return the codec that `text` names, or raise `InputError`.

    `text` is a name in `CODECS` with its options, or a class of your own, as `module:Name(step=2)`.

    >>> parse("uniform(bits=4)")
    Uniform(bits=4)
    """
    codec = notation.build(text, CODECS)
    if not isinstance(codec, Codec):
        raise InputError(f"{text}: a codec needs encode(arrays, seed), decode(payload, like, seed)")
    return codec


def parse_built_in(text: str) -> Codec:
    """Parse a codec's text that came from another machine: no module is imported for it."""
    if notation.parse_call(text)[0] not in CODECS:
        raise InputError(f"{text[:80]!r} is not a built-in codec")
    return parse(text)


def spell(codec: Codec) -> str | None:
    """Return the text that parses to a built-in codec, and None for any other codec.

    >>> spell(parse("TopK( k = 6 )"))
    'topk(k=6, bits=32)'
    """
    name = next((name for name, kind in CODECS.items() if kind is type(codec)), None)
    if name is None or not dataclasses.is_dataclass(codec):
        return None
    options = dataclasses.asdict(codec).items()
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in options if value is not None)})"
