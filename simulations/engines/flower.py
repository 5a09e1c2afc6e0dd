"""The `flower` engine: `flwr run`, for a simulation on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clients.models import saved
from fl_app.server import bundle
from simulations.engines.engine import Engine
from simulations.engines.superlink import private_superlink
from thinwire_link.common import notation
from thinwire_link.common.errors import FederationError

_MOST_ATTEMPTS = 2


class FlowerEngine(Engine):
    """Submits the app to a SuperLink that is started for the purpose."""

    _attempts = frozenset[int]()
    """The ids of the simulations that Flower has started for this run."""

    @contextmanager
    def started(self, run_config: dict[str, Any], log: Path) -> Iterator[None]:
        """Make the run by `flwr run`."""
        config = self.config
        with private_superlink(config.ray_address) as self._superlink:
            app = self._superlink.scratch / "app"
            bundle.write_app(app, run_config)
            if config.is_remote:
                bundle.add_own_modules(app, run_config)
                if notation.is_path(config.model):
                    saved.add_to_bundle(config.path(config.model), app)
            with self._superlink.run(app, self._federation_config(), log) as self._flwr:
                yield

    def _federation_config(self) -> str:
        if self.config.ray_address:
            cpus = self.config.threads or 1
            return f"num-supernodes={self.nodes} client-resources-num-cpus={cpus}"
        return self.resources.federation_config(self.nodes)

    def is_running(self) -> bool:
        """Whether both `flwr run` and its SuperLink are there."""
        return self._flwr.poll() is None and self._superlink.is_up()

    def check_start(self) -> None:
        """Give up where Flower would not: it restarts a slow simulation every 30 s, for ever."""
        self._attempts |= self._superlink.simulations()
        if len(self._attempts) > _MOST_ATTEMPTS:
            raise FederationError(
                f"Flower's simulation missed its limit of 30 s to start {_MOST_ATTEMPTS} times, "
                "as it does when other work keeps the cores busy; "
                "wait for that work, or use engine=local, which has no such limit"
            )
