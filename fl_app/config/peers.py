"""From a config to the network of a consensus, and to the rules by which its devices mix."""

from dataclasses import replace

from clients.shards import listed
from fl_app.config import Config, per_node
from strategies.consensus.graphs import topologies
from strategies.consensus.graphs.network import Network
from strategies.consensus.peer import packets
from strategies.consensus.peer.mixing import MIXINGS
from strategies.consensus.peer.rules import Rules
from thinwire_link import Link
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.protocol.frames import MAX_HEADER


def network(config: Config, nodes: int) -> Network:
    """Return the network. A `local` run has no links."""
    if not config.has_peers:
        return Network(topologies.ISOLATED, nodes)
    try:
        topology = topologies.parse(config.topology, config.path(""))
    except InputError as error:
        raise InputError(f"topology: {error}") from None
    return Network(topology, nodes, config.seed, config.link_loss, config.message_loss)


def check_graph(config: Config, network: Network) -> None:
    """Refuse a graph that cannot be built, or whose one-way links the settings cannot use."""
    mutual = network.survey(config.num_server_rounds).mutual
    for key, needs in (
        ("gradient-exchange", config.gradient_exchange != "off"),
        ("mixing", config.mixing == "metropolis"),
    ):
        if needs and not mutual:
            raise InputError(f"{key}: it needs all links to go both ways, unlike {config.topology}")


def notes(config: Config, network: Network) -> list[str]:
    """Return a note if the graph falls into parts."""
    groups = network.survey(config.num_server_rounds).groups
    smallest = listed(min(groups, key=len))
    note = f"the graph never connects: it has {len(groups)} parts, and the smallest is {smallest}"
    return [note] if len(groups) > 1 else []


def rules(config: Config, link: Link, initial: Weights) -> Rules:
    """Return the devices' rules, or refuse a codec or steps that do not fit the model."""
    link = replace(link, downlink=link.uplink)
    link.check_fits(initial, MAX_HEADER + packets.MAX_HEADER)
    trained = [name for name in initial if name not in link.layout.exact]
    steps = per_node.fixed_numbers(config.gradient_step)
    if len(steps) not in (1, len(trained)):
        raise InputError(
            f"gradient-step: it has {len(steps)} values; give one, or one for each of the "
            f"model's {len(trained)} trainable arrays"
        )
    by_name = dict(zip(trained, steps * (len(trained) // len(steps)), strict=True))
    return Rules(
        link=link,
        mixing=MIXINGS[config.mixing],
        step=config.consensus_step,
        max_lag=config.max_lag,
        max_copies=config.max_copies,
        hand_over=config.hand_over,
        gradient_steps={} if config.gradient_exchange == "off" else by_name,
        smoothing=config.gradient_smoothing,
    )
