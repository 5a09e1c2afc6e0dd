"""The time and memory of each codec, for models of 1 and 25 million weights.

    python -m benchmarks.codec_speed

A model is three square layers with biases. An update has a falling spectrum, as training gives it.
Times are the least CPU time of some tries. Memory is the peak of NumPy's and Python's allocations,
in a further try, as a multiple of the model's size.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.common import print_table
from thinwire_link import CODECS, parse

SIZES = {"1M": (577, 5), "25M": (2886, 1)}
"""The width of the layers, and the number of tries."""
REQUIRED_OPTIONS = {"topk": "topk(fraction=0.01, bits=8)", "budget": "budget(ratio=1000)"}
"""The codecs that have no default for an option."""


def update(width: int, seed: int = 0) -> list[NDArray]:
    rng, arrays = np.random.default_rng(seed), []
    for _ in range(3):
        left, right = (rng.standard_normal((width, 200), np.float32) for _ in range(2))
        kernel = left / np.arange(1, 201, dtype=np.float32) @ right.T
        kernel += 0.1 * rng.standard_normal(kernel.shape, np.float32)
        arrays += [1e-3 * kernel, 1e-3 * rng.standard_normal(width, np.float32)]
    return arrays


def timed(work: Callable[[], Any], tries: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(tries):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def measured(text: str, arrays: list[NDArray], tries: int) -> tuple[float, float, float]:
    codec = parse(text)
    encoding, payload = timed(lambda: codec.encode(arrays, 0), tries)
    decoding, _ = timed(lambda: codec.decode(payload, arrays, 0), tries)
    tracemalloc.start()
    codec.decode(codec.encode(arrays, 0), arrays, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return encoding, decoding, peak / sum(array.nbytes for array in arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*(REQUIRED_OPTIONS.get(name, name) for name in CODECS), "budget(ratio=30)"]
    parser.add_argument("codecs", nargs="*", default=everything)
    models = {size: (update(width), tries) for size, (width, tries) in SIZES.items()}
    rows = []
    for text in parser.parse_args().codecs:
        small, large = (measured(text, *model) for model in models.values())
        rows.append(
            {
                "codec": f"`{text}`",
                "1M: encode, decode ms": f"{1e3 * small[0]:.0f}, {1e3 * small[1]:.0f}",
                "25M: encode, decode ms": f"{1e3 * large[0]:.0f}, {1e3 * large[1]:.0f}",
                "× time": f"{sum(large[:2]) / sum(small[:2]):.0f}",
                "peak memory in models: 1M, 25M": f"{small[2]:.1f}, {large[2]:.1f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
