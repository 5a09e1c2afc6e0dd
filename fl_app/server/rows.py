"""A round's measurements as rows of the run folder's tables."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import mean
from typing import Any

from fl_app.grids.run_grid import MessageBytes
from strategies.simulated.energy import Footprint
from thinwire_link.common.records import EPSILON, NOISE
from thinwire_link.common.reports import RoundMetrics, Status, Traffic, round_budget

Row = dict[str, Any]
_SHARES = ("accuracy", "macro_f1")
_SCORES = (*_SHARES, "loss", "mae", "rmse")


@dataclass(frozen=True)
class Round:
    """All that was measured in one round. Round 0 is the start, before any training."""

    number: int
    seconds: float
    messages: MessageBytes
    metrics: RoundMetrics
    scores: Mapping[str, float] = field(default_factory=dict)
    simulated_seconds: float | None = None
    footprint: Footprint | None = None
    link_bytes: int | None = None
    epsilon: float | None = None
    epsilon_column: str = "epsilon"

    @property
    def trained(self) -> int:
        """The number of updates that were used."""
        return sum(outcome.status is Status.TRAINED for outcome in self.metrics.outcomes)


def round_row(current: Round) -> Row:
    """Return the row of `rounds.csv`."""
    traffic = current.metrics.traffic.values()
    budget, needed = round_budget(traffic)
    return {
        "round": current.number,
        **current.scores,
        "bytes_up": sum(node.bytes_up for node in traffic),
        "bytes_down": sum(node.bytes_down for node in traffic),
        "bytes_peer": sum(node.bytes_peer for node in traffic),
        "message_bytes": current.messages.message_bytes + current.metrics.direct_bytes,
        "eval_bytes": current.messages.eval_bytes,
        "link_bytes": current.link_bytes,
        "epsilon": None,
        current.epsilon_column: current.epsilon,
        "seconds": round(current.seconds, 6),
        "simulated_seconds": current.simulated_seconds,
        **(asdict(current.footprint) if current.footprint else {}),
        "nodes_trained": current.trained,
        "bytes_uncompressed": sum(node.bytes_uncompressed for node in traffic),
        "budget_bytes": budget or None,
        "needed_bytes": needed or None,
        **_rates(traffic),
    }


def node_rows(current: Round, classes: int) -> Iterator[Row]:
    """Yield the rows of `nodes.csv`. If a node has several, its traffic is in the last."""
    last = {outcome.node_id: outcome for outcome in current.metrics.outcomes}
    for outcome in current.metrics.outcomes:
        node = outcome.node_id if last[outcome.node_id] is outcome else None
        traffic = current.metrics.traffic.get(node or -1, Traffic())
        evaluation = outcome.evaluation
        trained = outcome.status is Status.TRAINED
        yield {
            "round": current.number,
            "node": outcome.shard,
            "status": outcome.status,
            "examples": outcome.examples,
            **node_scores(evaluation, classes),
            **{
                f"{samples}_{name}": _float(evaluation, f"{samples}-{name}")
                for samples in ("self", "shared")
                for name in ("accuracy", "loss", "mae")
            },
            "train_loss": _float(outcome.metrics, "loss"),
            current.epsilon_column: _float(outcome.metrics, EPSILON),
            "noise_multiplier": _float(outcome.metrics, NOISE),
            "staleness": outcome.staleness if trained or outcome.status is Status.STALE else None,
            "bytes_up": traffic.bytes_up,
            "bytes_down": traffic.bytes_down,
            "bytes_peer": traffic.bytes_peer,
            "resent": int(traffic.resent),
            "load_seconds": _float(outcome.metrics, "load-s", digits=6),
            "train_seconds": _float(outcome.metrics, "train-s", digits=6),
            "eval_seconds": _float(evaluation, "seconds", digits=6),
            "coding_seconds": round(traffic.coding_seconds, 6) if trained else None,
            "reason": outcome.reason,
            "final_validation_loss": _float(outcome.metrics, "validation-loss"),
            **_rates([traffic]),
        }


def class_rows(current: Round, names: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of `classes.csv`."""
    for outcome in current.metrics.outcomes:
        for label, (examples, correct) in enumerate(_class_counts(outcome.evaluation, len(names))):
            yield {
                "round": current.number,
                "node": outcome.shard,
                "class": label,
                "examples": examples,
                "accuracy": correct / examples if examples else None,
                "name": names[label],
            }


def _rates(traffic: Collection[Traffic]) -> Row:
    """Return the sums of the ideal rates and the mean distortion, where they were recorded."""
    totals: dict[str, Callable[[list[float]], float]]
    totals = {"ideal_raw_bits": sum, "ideal_entropy_bits": sum, "distortion": mean}
    row: Row = {}
    for column, total in totals.items():
        if values := [value for node in traffic if (value := getattr(node, column)) is not None]:
            row[column] = total(values)
    return row


def _float(reported: Mapping[str, Any], key: str, digits: int | None = None) -> float | None:
    """Return a number that a node reported, and None for anything else that it put there."""
    value = reported.get(key)
    if not isinstance(value, float):
        return None
    return value if digits is None else round(value, digits)


def node_scores(evaluation: Mapping[str, Any], classes: int) -> dict[str, float]:
    """Return the scores in a node's untrusted report. Counts for each class give its accuracy."""
    scores = {name: value for name in _SCORES if (value := _float(evaluation, name)) is not None}
    counts = _class_counts(evaluation, classes)
    if examples := sum(seen for seen, _ in counts):
        scores["accuracy"] = sum(right for _, right in counts) / examples
    return {k: v for k, v in scores.items() if k not in _SHARES or 0 <= v <= 1}


def _class_counts(evaluation: Mapping[str, Any], classes: int) -> list[tuple[int, int]]:
    """Return a node's (examples, correct) for each class, or nothing if they make no sense."""
    examples, correct = evaluation.get("examples"), evaluation.get("correct")
    if not (isinstance(examples, list) and isinstance(correct, list)):
        return []
    if not len(examples) == len(correct) == classes:
        return []
    counts = list(zip(examples, correct, strict=True))
    return counts if all(0 <= right <= seen for seen, right in counts) else []
