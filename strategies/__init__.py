"""Federated algorithms as Flower strategies, in NumPy. Nothing here imports TensorFlow.

A new strategy is a subclass of `base.NamedStrategy`, and a row in `STRATEGIES`.
"""

from strategies.base import NamedStrategy
from strategies.centralized import Centralized
from strategies.consensus.client import add_consensus
from strategies.consensus.strategy import Consensus, Local
from strategies.fedavg import QuantizedFedAvg
from strategies.parameter_server import ParameterServer

__all__ = [
    "STRATEGIES",
    "Centralized",
    "Consensus",
    "Local",
    "ParameterServer",
    "QuantizedFedAvg",
    "add_consensus",
]

STRATEGIES: dict[str, type[NamedStrategy]] = {
    "fedavg": QuantizedFedAvg,
    "parameter-server": ParameterServer,
    "consensus": Consensus,
    "centralized": Centralized,
    "local": Local,
}
"""The values of the setting `strategy`."""
