"""What a process that runs the ClientApp keeps from one message to the next."""

from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any

from flwr.app import ArrayRecord, Context
from numpy.typing import NDArray

from clients.client import ShardClient
from fl_app.config import load_config, peers
from fl_app.config.conditions import Roles
from fl_app.experiment import Experiment, cluster, programs
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation import demands
from fl_app.federation.folders import DeviceFolder, DeviceSettings
from strategies.consensus.peer.rules import Rules
from thinwire_link import CompressionMod, Link
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights

OPTIMIZER = "optimizer"
"""Where a node's state has its optimizer's."""


class Worker:
    """The data, the plan and the compiled model of one run. It holds nothing of any one node."""

    def __init__(
        self, run_config: dict[str, Any], nodes: int, device: DeviceFolder | None = None
    ) -> None:
        self.device = device
        self.demand = None
        self.least_nodes = 0
        uses_litert = programs.runs_litert(str(run_config.get("runtime", "auto")).lower())
        if device:
            run_config = _for_runtime(run_config, uses_litert)
            settings = DeviceSettings.read(device.folder)
            run_config = demands.accepted(run_config, device, settings)
            self.demand = settings.demand
            self.least_nodes = settings.least_nodes
        self.config = load_config(run_config)
        self.experiment: Experiment
        if device:
            self.experiment = DeviceExperiment(self.config, device, nodes)
        elif self.config.federation:
            raise InputError("the node config needs device, the path of the device's folder")
        elif self.config.ray_address:
            self.experiment = cluster.fetch(self.config)
        else:
            self.experiment = Experiment(self.config)
        self.experiment.threads = self.config.threads
        self.experiment.uses_litert = uses_litert
        self.plan = self.experiment.plan(nodes)
        self.roles = Roles.of(self.config, nodes)

    def forget_model(self) -> None:
        """Drop all that was made of the experiment's earlier model."""
        for name in ("link", "mod", "rules"):
            vars(self).pop(name, None)

    @cached_property
    def link(self) -> Link:
        """The link's settings. This builds the model, which is the slow part of getting ready."""
        return self.experiment.link(len(self.plan.shards))

    @cached_property
    def mod(self) -> CompressionMod:
        """The node's end of the link."""
        return CompressionMod(
            self.link, self.initial, statistics=self._with_statistics, least_nodes=self.least_nodes
        )

    def _with_statistics(self, shared: ArrayRecord, context: Context) -> list[NDArray]:
        return self.client(identity(context)[0]).with_statistics(shared.to_numpy_ndarrays())

    @property
    def initial(self) -> Weights:
        """The run's first model."""
        return self.experiment.learner.initial

    def client(self, shard: int, **options: Any) -> ShardClient:
        """Return a shard's client. `options` are further arguments of its class."""
        return self.experiment.client(len(self.plan.shards), shard, **options)

    @cached_property
    def rules(self) -> Rules:
        """What the devices of a consensus share."""
        return peers.rules(self.config, self.link, self.initial)

    def examples(self, shard: int) -> int:
        """Return the number of examples that a shard claims."""
        claim = self.config.bad_examples if shard in self.roles.bad else 0
        return claim or len(self.plan.shards[shard].train)


def _for_runtime(run_config: dict[str, Any], uses_litert: bool) -> dict[str, Any]:
    """Refuse what needs TensorFlow on a device without it. A graph has its loss built in."""
    for key, usual in (("privacy", "none"), ("runtime", "auto")):
        if run_config.get(key, usual) not in (usual, "litert") and not find_spec("tensorflow"):
            raise InputError(f"{key}: it needs TensorFlow on the device; {programs.TO_INSTALL}")
    return run_config | {"loss": "auto"} if uses_litert else run_config


def identity(context: Context) -> tuple[int, int]:
    """Return a node's shard and the number of shards."""
    shard, nodes = (context.node_config.get(key) for key in ("partition-id", "num-partitions"))
    if not (isinstance(shard, int) and isinstance(nodes, int) and 0 <= shard < nodes):
        raise InputError(
            f"the node config needs 0 <= partition-id < num-partitions, not {shard} and {nodes}"
        )
    return shard, nodes


def worker_for(context: Context) -> Worker:
    """Return this process's worker for the run that `context` belongs to."""
    settings: Any = tuple(context.run_config.items())
    return _worker(
        context.run_id, settings, identity(context)[1], DeviceFolder.of(context.node_config)
    )


@lru_cache(maxsize=1)
def _worker(
    _run_id: int, run_config: tuple[tuple[str, Any], ...], nodes: int, device: DeviceFolder | None
) -> Worker:
    return Worker(dict(run_config), nodes, device)
