"""What a node does: data, shards, models, Keras training and evaluation.

Only `clients.backend` imports TensorFlow, so data and settings are checked without waiting for it.
"""

import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def configure_tensorflow() -> None:
    """Set the environment variables of a process that trains, before it imports TensorFlow.

    The two apps call this as they are loaded: Flower's simulation imports TensorFlow itself right
    afterwards, and its workers inherit the environment. A user's own process is left alone.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Left alone, the first process to touch a GPU takes all of its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if platform.machine() == "x86_64":
        # TensorFlow enables oneDNN by itself on only some x86 CPUs; it speeds up the others too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


@contextmanager
def silence() -> Iterator[None]:
    """Discard all output. LiteRT's native code writes straight to the file descriptors."""
    streams = (sys.stdout, sys.stderr)
    for stream in streams:
        stream.flush()
    kept = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "wb") as sink, warnings.catch_warnings(action="ignore"):
            for number in kept:
                os.dup2(sink.fileno(), number)
            yield
    finally:
        for stream in streams:
            stream.flush()
        for number, copy in kept.items():
            os.dup2(copy, number)
            os.close(copy)
