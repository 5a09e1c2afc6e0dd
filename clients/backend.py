"""TensorFlow and Keras as training needs them. Only processes that train import this."""

import contextlib

import clients

clients.configure_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

__all__ = ["keras", "limit_threads", "tf"]


def limit_threads(threads: int) -> None:
    """Fix the threads of each operation; 0 is one for each core.

    Sums depend on the number of threads, so equal results on different machines need a fixed one.
    TensorFlow takes the setting only before its first operation.
    """
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(threads, 1))
