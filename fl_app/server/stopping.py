"""When to end a run early."""

import math
from dataclasses import dataclass
from enum import StrEnum

from thinwire_link.common.saving import savable


@savable("Stop")
class Stop(StrEnum):
    """Why a run ended."""

    ROUNDS = "rounds"
    TARGET = "target"
    PATIENCE = "patience"
    ON_ROUND = "on_round"
    PRIVACY = "privacy"

    @property
    def can_go_on(self) -> bool:
        """Whether a resume makes further rounds, if the run has any left."""
        return self in (Stop.ROUNDS, Stop.ON_ROUND)


@savable("Stopping")
@dataclass
class Stopping:
    """Early stopping: at either target, or after over `patience` rounds with no better score.

    A rule that is 0 is off.

    >>> rule = Stopping(patience=1)
    >>> [rule.judge(n, accuracy, loss=1.0) for n, accuracy in enumerate([0.5, 0.5, 0.4])]
    [None, None, <Stop.PATIENCE: 'patience'>]
    """

    target_accuracy: float = 0.0
    target_loss: float = 0.0
    patience: int = 0
    best_score: float = -math.inf
    best_round: int = 0

    def judge(
        self, server_round: int, accuracy: float, loss: float, score: float | None = None
    ) -> Stop | None:
        """Take a round's scores on the validation data, and say whether to stop.

        Patience watches `score`, of which higher is better, and by default the accuracy.
        """
        if self.target_accuracy and accuracy >= self.target_accuracy:
            return Stop.TARGET
        if self.target_loss and loss <= self.target_loss:
            return Stop.TARGET
        if (score := accuracy if score is None else score) > self.best_score:
            self.best_score, self.best_round = score, server_round
        if self.patience and server_round - self.best_round > self.patience:
            return Stop.PATIENCE
        return None
