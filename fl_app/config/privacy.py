"""What follows from the settings `privacy` and `secure-aggregation`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import thinwire_link
from clients.shards import listed
from strategies.scheduling import schedules
from thinwire_link.common import notation
from thinwire_link.secure.vectors import can_be_summed

if TYPE_CHECKING:
    from fl_app.config import Config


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


def notes(config: "Config", examples: Sequence[int]) -> Iterator[str]:
    """Yield what the user should know of a private run, given each node's samples."""
    if not (wanted := config.dp_sgd):
        return
    if not config.federation:
        yield "privacy: this simulation draws its noise from the seed, so it protects no real data"
    if weak := [node for node, count in enumerate(examples) if count * wanted.delta >= 1]:
        yield f"privacy: δ={wanted.delta:g} is not below one over the samples of: {listed(weak)}"
    if config.shared_per_class or config.shared_indices:
        yield "privacy: ε does not hold for the shared samples, which all nodes train on"
    if config.window_rows > config.stride:
        windows = math.ceil(config.window_rows / config.stride)
        yield f"privacy: ε holds for one window, and a row is in up to {windows} windows"
