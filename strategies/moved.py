"""The import paths of earlier releases, which lead to the modules where the code is now.

>>> import thinwire_link
>>> from strategies.compression import Compressed
>>> Compressed is thinwire_link.Compressed
True
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "strategies.compression": "thinwire_link",
    "strategies.compression.buckets": "thinwire_link.codecs.buckets",
    "strategies.compression.catalog": "thinwire_link.codecs.catalog",
    "strategies.compression.codec": "thinwire_link.codecs.codec",
    "strategies.compression.link": "thinwire_link.link",
    "strategies.compression.mod": "thinwire_link.mod",
    "strategies.compression.situation": "thinwire_link.codecs.context",
    "strategies.compression.wire": "thinwire_link.entropy.wire",
    "strategies.compression.wrapper": "thinwire_link.compressed",
    "strategies.consensus.topologies": "strategies.consensus.graphs.topologies",
    "strategies.errors": "thinwire_link.common.errors",
    "strategies.randomness": "thinwire_link.common.randomness",
    "strategies.records": "thinwire_link.common.records",
    "strategies.reports": "thinwire_link.common.reports",
    "strategies.roster": "strategies.registry",
    "strategies.saving": "thinwire_link.common.saving",
    "strategies.schedules": "strategies.scheduling.schedules",
    "strategies.staleness": "strategies.asynchronous.staleness",
    "clients.architectures": "clients.models.architectures",
    "clients.model_choice": "clients.models.choice",
    "clients.optimizers": "clients.training.optimizers",
    "clients.partitions": "clients.shards.partitions",
}
NAMES = {
    "Hello": "NodeInfo",
    "Roster": "NodeRegistry",
    "Situated": "ContextAware",
    "Situation": "CodecContext",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        new = vars(import_module(MODULES[module.__name__]))
        public = {name: value for name, value in new.items() if not name.startswith("_")}
        vars(module).update(public, **{old: new[now] for old, now in NAMES.items() if now in new})


# First, because a checkout may still have an old folder with nothing but bytecode in it.
sys.meta_path.insert(0, _MovedModules())
