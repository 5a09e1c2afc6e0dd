"""Which round's model a run saves: the last, unless an earlier one was clearly better."""

import math

import numpy as np

from clients.learner import Score
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved

_STANDARD_ERRORS = 2


class BestRound(Saved):
    """Keeps the model with the lowest training loss on some samples that are not the test set.

    Args:
        metric: The score that must have got worse too, or "" if only the loss counts.
        lower_is_better: Of that score.
    """

    SAVED = {key: key for key in ("number", "weights", "losses", "merit", "is_preferred")}

    def __init__(self, metric: str, *, lower_is_better: bool) -> None:
        self._metric = metric
        self._sign = -1 if lower_is_better else 1
        self.number = 0
        self.weights: Weights = {}
        self.losses = np.zeros(0, np.float32)
        self.merit = 0.0
        self.is_preferred = False
        """Whether the latest round is worse than the kept one by more than chance explains."""

    def consider(self, number: int, weights: Weights, score: Score) -> None:
        """Take a round's model, and its score on the same samples as before."""
        losses = score.training_losses
        merit = self._sign * score.metrics.get(self._metric, 0.0)
        if len(losses) != len(self.losses) or losses.mean() <= self.losses.mean():
            self.number = number
            self.weights = weights
            self.losses = losses
            self.merit = merit
        rise = losses.astype(np.float64) - self.losses
        is_clear = rise.mean() > _STANDARD_ERRORS * rise.std() / math.sqrt(len(rise))
        self.is_preferred = bool(is_clear and (merit < self.merit or not self._metric))
