"""What follows from the settings `privacy` and `secure-aggregation`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

import thinwire_link
from clients.data import Dataset
from clients.shards import Plan, listed
from strategies.scheduling import schedules
from thinwire_link.common import notation
from thinwire_link.secure.vectors import can_be_summed

if TYPE_CHECKING:
    from fl_app.config import Config

_OF_WHOLE_ROWS = ("iid", "blocks", "files", "groups")
"""The partitions that look at no label, and give each private row to one node."""


def conflicts(config: "Config") -> Iterator[str]:
    """Yield a message for each setting that would undo one of the two, with the reason."""
    if config.dp_sgd:
        asked = set(config.node_evaluation.split(","))
        against = {
            "strategy=centralized, in which nodes send their samples": config.pools_samples,
            "rebalance, by which one sample's label decides which others train": config.rebalance,
            "gradient-exchange, whose gradients get no noise": config.gradient_exchange != "off",
            "hand-over, since a node also finishes when its budget is spent": config.hand_over,
            "node-evaluation=self or classes, whose scores of a node's own samples get no noise": (
                asked & {"self", "classes"}
            ),
        }
        yield from (f"privacy: it cannot go with {text}" for text, hit in against.items() if hit)
    if config.secure_aggregation:
        rounds = config.strategy_class.aggregates
        single = {
            f"strategy={config.strategy}, which has no server that sums updates": not rounds,
            "asynchronous=true, which applies updates one by one": config.asynchronous,
            f"aggregation={config.aggregation}, which compares single updates": (
                notation.parse_call(config.aggregation)[0].lower() != "mean"
            ),
            f"uplink={config.uplink}, whose messages cannot be added; use summable or none": (
                not can_be_summed(thinwire_link.parse(config.uplink))
            ),
            "hand-over, which takes one node's model": config.hand_over,
            "delayed-nodes, whose updates are kept apart": config.delayed_nodes,
            "record-rates, which measures single updates": config.record_rates,
        }
        for text in (text for text, hit in single.items() if hit):
            yield f"secure-aggregation: it cannot go with {text}"


def codec(config: "Config", text: str, nodes: int) -> thinwire_link.Codec:
    """Return a link's codec. For a secure sum, `summable` counts the bits that the sum adds."""
    found = thinwire_link.parse(text)
    summable = thinwire_link.Link(uplink=found).summable
    if config.secure_aggregation and summable and summable.nodes == 1:
        return replace(summable, nodes=config.nominal_active(nodes))
    return found


def planned_rounds(config: "Config", nodes: int) -> int:
    """Return the rounds over which a node spreads its budget.

    Where chance or speed decides who trains, that is the mean and two standard deviations.
    """
    assert config.dp_sgd
    active = config.nominal_active(nodes)
    rounds, share = config.synchronous_rounds(active), min(active / nodes, 1)
    if config.dp_sgd.rounds or config.schedule.partition("(")[0] not in schedules.SCHEDULES:
        return config.dp_sgd.rounds or rounds
    variance = rounds * share * (1 if config.asynchronous else 1 - share)
    return min(math.ceil(rounds * share + 2 * math.sqrt(variance)), config.num_server_rounds)


def shared_rows(config: "Config", data: Dataset, plan: Plan) -> str:
    """Return why a private sample or row is trained on at more than one place, if it is."""
    own = np.concatenate([shard.train for shard in plan.shards])
    own = own[~np.isin(own, plan.shared)]
    if config.noisy_nodes or len(np.unique(own)) < len(own):
        return "a sample is dealt more than once"
    keeps_rows_apart = notation.parse_call(config.partition)[0] in _OF_WHOLE_ROWS
    if len(own) and data.spacing > 1 and (config.shards or not keeps_rows_apart):
        return "the partition deals one row's windows to several nodes, unlike blocks or files"
    return ""


def guarantee(config: "Config", data: Dataset, plan: Plan) -> dict[str, str]:
    """Return the `unit` that a private run's ε is for, and why it is only `simulated`, if it is."""
    assert config.dp_sgd
    cause = shared_rows(config, data, plan)
    if config.dp_sgd.noise == "seed":
        cause = "the noise comes from the seed"
    elif not data.is_private:
        cause = "an earlier release took the scale from the training samples"
    return {"unit": "sample" if data.columns is None else "row", "simulated": cause}


def notes(config: "Config", data: Dataset, plan: Plan) -> Iterator[str]:
    """Yield what the user should know of a private run."""
    if not (wanted := config.dp_sgd):
        return
    if cause := guarantee(config, data, plan)["simulated"]:
        yield f"privacy: ε is simulated, and protects nothing, since {cause}"
    examples = plan.label_counts(data.num_classes).sum(axis=1)
    if (weak := np.flatnonzero(examples * wanted.delta >= 1)).size:
        yield f"privacy: δ={wanted.delta:g} is not below one over the samples of: {listed(weak)}"
    if config.shared_per_class or config.shared_indices:
        yield "privacy: the shared samples, which all nodes train on, are public"
    if notation.parse_call(config.partition)[0] not in _OF_WHOLE_ROWS:
        yield "privacy: ε holds for the shards as dealt; a partition by label shows in their sizes"
