"""The codecs by name."""

import dataclasses
from collections.abc import Callable

from thinwire_link.codecs.binary import OneBit, Sign
from thinwire_link.codecs.budget import Budget, LowRank
from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.dithering import QSGD, Dithered, Nested
from thinwire_link.codecs.floats import Float16, Uncompressed
from thinwire_link.codecs.qcs import QCS
from thinwire_link.codecs.scalefit import SGQ, LossAware, ScaleFit
from thinwire_link.codecs.ternary import Ternary
from thinwire_link.codecs.topk import TopK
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
}


def parse(text: str) -> Codec:
    """Return the codec that `text` names, such as `topk(k=600)` or `my_module:MyCodec(step=2)`."""
    codec = notation.build(text, CODECS)
    if not isinstance(codec, Codec):
        raise InputError(f"{text}: a codec needs encode(arrays, seed), decode(payload, like, seed)")
    return codec


def parse_built_in(text: str) -> Codec:
    """Return the codec that another machine names. No module is imported on its word."""
    if notation.parse_call(text)[0] not in CODECS:
        raise InputError(f"{text[:80]!r} is not a built-in codec")
    return parse(text)


def spell(codec: Codec) -> str | None:
    """Return the text of a built-in codec, and None for any other.

    >>> spell(parse("TopK( k = 6 )"))
    'topk(k=6, bits=32)'
    """
    name = next((name for name, kind in CODECS.items() if kind is type(codec)), None)
    if name is None or not dataclasses.is_dataclass(codec):
        return None
    options = dataclasses.asdict(codec).items()
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in options if value is not None)})"
