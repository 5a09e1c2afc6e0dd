"""Which model a node uses after a run: the one that is best on its own held-out samples."""

import math
from dataclasses import dataclass

import numpy as np

from clients.client import ShardClient
from clients.learner import Arrays, Learner, Score
from fl_app.shelf import Choice, Verdict


@dataclass(frozen=True)
class Judged:
    """A node's `verdict`, and the run's weights that it would use: the shared or its own ones."""

    verdict: Verdict
    weights: Arrays


def judge(
    client: ShardClient,
    shared: Arrays,
    personal_epochs: int,
    *,
    previous: Score | None = None,
    has_previous: bool = False,
    beats_baseline: bool = True,
) -> Judged:
    """Compare a run's model, a copy that the node fine-tunes, and the model in use.

    Args:
        previous: The score of the model in use on `client.held_out`, if it could be scored.
        has_previous: Whether there is a model in use.
        beats_baseline: Whether the run's model does so on the server's test set. It decides for a
            node that has no held-out samples.
    """
    learner = client.learner
    x, y = client.held_out
    kept: Choice = "previous" if has_previous else "baseline"
    if not len(y):
        return Judged(Verdict(uses="shared" if beats_baseline else kept), shared)
    models: dict[Choice, Arrays] = {"shared": shared}
    if personal_epochs:
        models["personal"] = client.fine_tuned(list(shared), personal_epochs)
    scores = {name: learner.score(each, x, np.arange(len(y)), y) for name, each in models.items()}
    best = max(models, key=lambda name: merit(learner, scores[name]))
    scores["baseline"] = learner.baseline(x, y)[1]
    if previous:
        scores["previous"] = previous
        wins = merit(learner, scores[best]) > merit(learner, previous)
    else:
        wins = holds_its_own(learner, scores[best], scores["baseline"])
    values = {name: score.columns[learner.criterion] for name, score in scores.items()}
    finite = {name: value for name, value in values.items() if math.isfinite(value)}
    verdict = Verdict.model_validate({"uses": best if wins else kept, "samples": len(y), **finite})
    return Judged(verdict, models[best])


def merit(learner: Learner, score: Score) -> tuple[float, float]:
    """Return what ranks models, the better higher: their criterion, and in a tie their loss."""
    is_error = learner.has_own_loss or learner.task.lower_is_better
    value = score.columns[learner.criterion]
    first, second = np.nan_to_num([-value if is_error else value, -score.loss], nan=-np.inf)
    return float(first), float(second)


def holds_its_own(learner: Learner, score: Score, baseline: Score) -> bool:
    """Whether a model is no worse than the baseline, by its criterion or by its loss.

    On samples of nearly one class, no model is as accurate as always naming that class.
    """
    pairs = zip(merit(learner, score), merit(learner, baseline), strict=True)
    first, second = (ours >= theirs for ours, theirs in pairs)
    return first or (second and math.isfinite(baseline.loss))
