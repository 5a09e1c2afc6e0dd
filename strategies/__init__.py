"""Federated algorithms, in NumPy and Flower's Message API. Nothing here imports TensorFlow."""

from strategies import moved  # noqa: F401
