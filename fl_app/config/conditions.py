"""The simulated conditions of a run: its clock, its energy, and which nodes are faulty."""

from dataclasses import dataclass, fields, replace
from typing import Any

from clients.shards import listed
from fl_app.config import Config, per_node
from fl_app.config.types import Applies
from strategies import aggregation
from strategies.simulated.clock import Clock
from strategies.simulated.energy import Energy
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import generator


def clock(config: Config, nodes: int) -> Clock:
    """Return the simulated clock. Rates and latencies that are given replace the profile's."""

    def numbers(key: str, text: str) -> list[float]:
        values = per_node.numbers(text, least=0)
        return per_node.for_each(key, values, nodes, generator(config.seed, key))

    links = per_node.repeated("link-profile", per_node.profiles(config.link_profile), nodes)
    for name in ("uplink_rate", "downlink_rate", "latency"):
        if (text := getattr(config, name)) != "auto":
            pairs = zip(links, numbers(name.replace("_", "-"), text), strict=True)
            links = [replace(link, **{name: value}) for link, value in pairs]
    return Clock(
        speeds=numbers("node-speeds", config.node_speeds),
        connections=links,
        seconds_per_example=config.seconds_per_example,
        jitter=config.speed_jitter,
        seed=config.seed,
    )


def energy(config: Config) -> Energy:
    """Return the model of energy. Each of its constants is a setting of the same name."""
    values: dict[str, Any] = {field.name: getattr(config, field.name) for field in fields(Energy)}
    if config.sidelink_bits_per_joule == "none":
        values["sidelink_bits_per_joule"] = None
    return Energy(**values)


@dataclass(frozen=True)
class Roles:
    """The shards with a simulated fault: the bad last, before them the noisy, then the delayed."""

    delayed: range
    noisy: range
    bad: range

    @classmethod
    def of(cls, config: Config, nodes: int) -> "Roles":
        """Assign the faults to the last of `nodes` shards."""
        bad = nodes - config.bad_nodes
        noisy = bad - config.noisy_nodes
        if (delayed := noisy - config.delayed_nodes) < 0:
            keys = [key for key in ("bad", "noisy", "delayed") if getattr(config, f"{key}_nodes")]
            named = " + ".join(f"{key}-nodes" for key in keys)
            raise InputError(f"{named}: that is {nodes - delayed} nodes, but the run has {nodes}")
        return cls(range(delayed, noisy), range(noisy, bad), range(bad, nodes))


def notes(config: Config, nodes: int) -> list[str]:
    """Return what the user should know of the faults, and of settings that may mislead."""
    roles = Roles.of(config, nodes)
    findings = {
        "bad shards, which send untrained models": roles.bad,
        f"delayed shards, whose results count {config.delay_rounds} rounds late": roles.delayed,
    }
    found = [f"{finding}: {listed(shards)}" for finding, shards in findings.items() if shards]
    if config.unused:
        found.append(f"strategy={config.strategy} does not use {', '.join(config.unused)}")
    found += [f"{k} is ignored: it needs {text}" for k, text in config.unmet(Applies).items()]
    if (rounds := config.synchronous_rounds(config.active(nodes))) < config.num_server_rounds:
        updates = config.num_server_rounds * config.buffer_size
        found.append(f"the run has {updates} updates, as many as {rounds} synchronous rounds")
    rule = aggregation.parse(config.aggregation)
    models = config.buffer_size if config.asynchronous else config.active(nodes)
    if isinstance(rule, aggregation.TrimmedMean) and not rule.cut(models):
        found.append(f"{config.aggregation} leaves out none of {models} models")
    return found
