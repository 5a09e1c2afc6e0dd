"""What a node does: data, shards, models, Keras training and evaluation.

TensorFlow is imported only by way of `clients.backend`, so that data and settings can be checked
without waiting for it. Its switches are set here all the same: Flower's simulation imports
TensorFlow itself, right after it has loaded the app, and its workers inherit the environment.
"""

import os
import platform

from strategies import moved  # noqa: F401

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Left alone, the first process to touch a GPU takes all of its memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
if platform.machine() == "x86_64":
    # TensorFlow enables oneDNN by itself on only some x86 CPUs; it speeds up the others too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
