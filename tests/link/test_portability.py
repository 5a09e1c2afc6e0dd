"""Committed payloads decode to the same bits, whatever the CPU can do."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

from tests.link.roundtrip import PINNED, awkward
from thinwire_link import parse
from thinwire_link.codecs.context import CodecContext
from thinwire_link.codecs.lowrank import portable

STEPS = json.loads((Path(__file__).parent / "budget_steps.json").read_text())
LIKE = [np.zeros((90, 50), np.float32), np.zeros(50, np.float32)]


def test_a_series_of_steps_leaves_the_same_arrays_and_memory():
    memory = b""
    for step in STEPS:
        codec = parse("budget(bytes=300)").given(CodecContext(memory=memory))
        arrays, memory = codec.decode_and_remember(bytes.fromhex(step["payload"]), LIKE, 0)
        assert zlib.crc32(b"".join([*(array.tobytes() for array in arrays), memory])) == step["crc"]


def check_all():
    # The same loop, uncompiled, is several times as fast on Python's floats as on NumPy's.
    diagonalize = portable._diagonalize
    portable._diagonalize = lambda *matrices: diagonalize(*map(memoryview, matrices))
    test_a_series_of_steps_leaves_the_same_arrays_and_memory()
    for text, pinned in PINNED.items():
        arrays = parse(text).decode(bytes.fromhex(pinned["payload"]), awkward(), 7)
        assert zlib.crc32(b"".join(array.tobytes() for array in arrays)) == pinned["crc"], text


def test_without_the_compiler_and_with_the_plainest_instructions():
    plain = {
        "NUMBA_DISABLE_JIT": "1",
        "NPY_DISABLE_CPU_FEATURES": " ".join(np._core._multiarray_umath.__cpu_dispatch__),
        "OPENBLAS_CORETYPE": "Nehalem",
    }
    code = "from tests.link.test_portability import check_all; check_all()"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=os.environ | plain, check=True)
