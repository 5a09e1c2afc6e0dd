"""What a process that runs the ClientApp keeps from one message to the next."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, cast

from flwr.app import ArrayRecord, Context
from numpy.typing import NDArray

from fl_app import cluster
from fl_app.config import load_config, peers
from fl_app.config.conditions import Roles
from fl_app.deployment import demands
from fl_app.deployment.experiment import DeviceExperiment
from fl_app.deployment.folders import DeviceFolder, DeviceSettings
from fl_app.experiment import Experiment
from fl_app.server import series
from strategies.consensus.peer.rules import Rules
from thinwire_link import CompressionMod, Link
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights

if TYPE_CHECKING:
    from clients.keras_client import ModelCache

OPTIMIZER = "optimizer"
"""Where a node's state has its optimizer's."""


class Worker:
    """The data, the plan and the compiled model of one run. It holds nothing of any one node."""

    def __init__(
        self, run_config: dict[str, Any], nodes: int, device: DeviceFolder | None = None
    ) -> None:
        self.device, self.demand = device, None
        if device:
            settings = DeviceSettings.read(device.folder)
            run_config, self.demand = demands.accepted(run_config, settings), settings.demand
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
        self.plan = self.experiment.plan(nodes)
        self.roles = Roles.of(self.config, nodes)

    @cached_property
    def parts(self) -> tuple["ModelCache", CompressionMod]:
        """The cached model and the node's end of the link. This imports TensorFlow."""
        from clients.backend import limit_threads
        from clients.keras_client import ModelCache
        from clients.models.building import get_weights

        limit_threads(self.config.threads)
        experiment = self.experiment
        model = experiment.build_model()
        cache = ModelCache(
            experiment.data, self.plan, model, experiment.train_config, self.config.seed
        )
        link = experiment.link(model, len(self.plan.shards))
        return cache, CompressionMod(link, get_weights(model), statistics=self._with_statistics)

    def _with_statistics(self, shared: ArrayRecord, context: Context) -> list[NDArray]:
        from clients.keras_client import KerasClient

        client = KerasClient(self.parts[0], identity(context)[0])
        return client.with_statistics(shared.to_numpy_ndarrays())

    @property
    def link(self) -> Link:
        """The link's settings."""
        return cast(Link, self.parts[1].link)

    @property
    def initial(self) -> Weights:
        """The run's first model."""
        return cast(Weights, self.parts[1].initial)

    @cached_property
    def rules(self) -> Rules:
        """What the devices of a consensus share."""
        return peers.rules(self.config, self.link, self.initial)

    def examples(self, shard: int) -> int:
        """Return the number of examples that a shard claims."""
        claim = self.config.bad_examples if shard in self.roles.bad else 0
        return claim or len(self.plan.shards[shard].train)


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
    settings: Any = tuple(context.state.get(series.SETTINGS, context.run_config).items())
    return _worker(
        context.run_id, settings, identity(context)[1], DeviceFolder.of(context.node_config)
    )


@lru_cache(maxsize=1)
def _worker(
    _run_id: int, run_config: tuple[tuple[str, Any], ...], nodes: int, device: DeviceFolder | None
) -> Worker:
    return Worker(dict(run_config), nodes, device)
