"""The codecs by name."""

from collections.abc import Callable

from strategies import notation
from strategies.compression.codec import Codec
from strategies.compression.floats import Float16, Uncompressed
from strategies.compression.topk import TopK
from strategies.compression.uniform import Uniform
from strategies.errors import InputError

CODECS: dict[str, Callable[..., Codec]] = {
    "none": Uncompressed,
    "float16": Float16,
    "uniform": Uniform,
    "topk": TopK,
}


def parse(text: str) -> Codec:
    """Return the codec that `text` names, such as `topk(k=600)` or `my_module:MyCodec(step=2)`."""
    codec = notation.build(text, CODECS)
    if not isinstance(codec, Codec):
        raise InputError(f"{text}: a codec needs encode(arrays, seed), decode(payload, like, seed)")
    return codec
