"""The figures of the report and the notebooks. Each takes `Runs`, and returns a matplotlib figure.

One that has nothing to show raises `NothingToShow`, with the reason.
"""

from simulations.plots.comparison import (
    accuracy,
    best_for_bytes,
    budget,
    disagreement,
    privacy,
    score,
)
from simulations.plots.fleet import device_scores, versions
from simulations.plots.last_model import confusion, node_errors, predictions, reconstruction_errors
from simulations.plots.one_run import class_accuracy, label_counts, participation, topology
from simulations.plots.style import NothingToShow, save

__all__ = [
    "NothingToShow",
    "accuracy",
    "best_for_bytes",
    "budget",
    "class_accuracy",
    "confusion",
    "device_scores",
    "disagreement",
    "label_counts",
    "node_errors",
    "participation",
    "predictions",
    "privacy",
    "reconstruction_errors",
    "save",
    "score",
    "topology",
    "versions",
]
