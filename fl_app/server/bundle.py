"""The Flower app as a folder that `flwr run` takes. An installed wheel has no such folder."""

import contextlib
import re
import shutil
import sys
from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import tomli_w

from fl_app.federation.installation import PACKAGES

__all__ = ["COMPONENTS", "PACKAGES", "write_app"]
COMPONENTS = {"serverapp": "fl_app.server_app:app", "clientapp": "fl_app.client_app:app"}


def add_code(folder: Path) -> None:
    """Copy the packages of the two apps."""
    for package in PACKAGES:
        source = import_module(package).__path__[0]
        shutil.copytree(source, folder / package, ignore=shutil.ignore_patterns("__pycache__"))


def write_app(folder: Path, run_config: Mapping[str, Any]) -> None:
    """Write the app, and a `pyproject.toml` whose default config is `run_config`."""
    folder.mkdir(parents=True, exist_ok=True)
    add_code(folder)
    project = {
        "name": "thinwire",
        "version": metadata.version("thinwire"),
        "description": metadata.metadata("thinwire")["Summary"],
    }
    app = {"publisher": "thinwire", "components": COMPONENTS, "config": dict(run_config)}
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")


def add_own_modules(folder: Path, run_config: Mapping[str, Any]) -> None:
    """Copy the user's modules that a config names, and what they import from beside them."""
    base = Path(run_config["base-dir"])
    finder = ModuleFinder([str(base)])
    for value in run_config.values():
        if named := re.match(r"([\w.]+?)(\.py)?:[A-Za-z_]", str(value)):
            with contextlib.suppress(ImportError, SyntaxError):  # Using it says what is wrong.
                finder.import_hook(named[1])
    for name, module in finder.modules.items():
        top, file = name.partition(".")[0], getattr(module, "__file__", None)
        if file and top not in (*PACKAGES, "simulations", "thinwire") and _is_own(top, base):
            target = folder / Path(file).relative_to(base)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _is_own(name: str, base: Path) -> bool:
    """A file that has a library's name is not what an import finds."""
    spec = None if name in sys.stdlib_module_names else find_spec(name)
    return bool(spec and spec.origin and base in Path(spec.origin).parents[:2])
