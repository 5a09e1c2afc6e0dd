"""The Flower app as a folder that `flwr run` takes. An installed wheel has no such folder."""

import shutil
from collections.abc import Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import tomli_w

PACKAGES = ("strategies", "clients", "fl_app")
COMPONENTS = {"serverapp": "fl_app.server_app:app", "clientapp": "fl_app.client_app:app"}


def write_app(folder: Path, run_config: Mapping[str, Any]) -> None:
    """Write the app's code, and a `pyproject.toml` whose default config is `run_config`."""
    for package in PACKAGES:
        source = import_module(package).__path__[0]
        shutil.copytree(source, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    project = {
        "name": "thinwire",
        "version": metadata.version("thinwire"),
        "description": metadata.metadata("thinwire")["Summary"],
    }
    app = {"publisher": "thinwire", "components": COMPONENTS, "config": dict(run_config)}
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")
