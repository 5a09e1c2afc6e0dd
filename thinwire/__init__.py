"""Federated learning over thin links.

`run` trains, `resume` goes on with a run, and `load` opens one. `sweep` makes many runs, and
`report` compares them. Every error that is meant for users is a `ThinwireError`.

Importing this package is quick and changes nothing: each name is loaded when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinwire.loading import load
    from thinwire.results import Run, report
    from thinwire.training import resume, run, sweep
    from thinwire_link.common.errors import InputError, ThinwireError

__all__ = ["InputError", "Run", "ThinwireError", "load", "report", "resume", "run", "sweep"]
_MODULES = {
    "thinwire.loading": ("load",),
    "thinwire.results": ("Run", "report"),
    "thinwire.training": ("resume", "run", "sweep"),
    "thinwire_link.common.errors": ("InputError", "ThinwireError"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("fl_app.federation.installation").release()
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'thinwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
