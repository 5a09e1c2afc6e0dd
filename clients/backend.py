"""The one place that imports TensorFlow and Keras, after settling how they behave."""

import contextlib
import os
import platform

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Left alone, the first process to touch a GPU takes all of its memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
if platform.machine() == "x86_64":
    # TensorFlow enables oneDNN by itself on only some x86 CPUs; it speeds up the others too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import tensorflow as tf

__all__ = ["keras", "limit_threads", "tf"]


def limit_threads(threads: int) -> None:
    """Fix the threads of each operation; 0 is one for each core.

    Sums depend on the number of threads, so equal results on different machines need a fixed one.
    TensorFlow takes the setting only before its first operation.
    """
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(threads, 1))
