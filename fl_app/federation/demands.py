"""What a device's owner demands in `device.toml`, checked against the settings of a run."""

from collections.abc import Mapping
from typing import Any

from clients import privacy
from fl_app.federation.folders import DeviceFolder, DeviceSettings
from fl_app.federation.parcel import Parcel
from fl_app.federation.pipe import TO_ACCEPT_CODE
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_PLAIN_TEXT = (
    *("target", "features", "ignore", "sequence", "time", "missing"),
    *("label", "dataset", "test-dataset"),
)
"""A colon in these settings imports nothing."""
_SEARCH_PATHS = ("base-dir", "launcher-dir")


def naming_code(values: Mapping[str, Any], parcel: Parcel) -> list[str]:
    """Return the settings for which a device would run code, or load a file that is named."""
    texts = {key: str(value) for key, value in values.items() if key not in _PLAIN_TEXT}
    model = texts.pop("model", "")
    keys = [key for key, text in texts.items() if notation.names_a_module(text)]
    is_built_in = not (notation.names_a_module(model) or notation.is_path(model))
    return keys if is_built_in or parcel.network else ["model", *keys]


def accepted(
    run_config: Mapping[str, Any], device: DeviceFolder, settings: DeviceSettings
) -> dict[str, Any]:
    """Return a run's settings as the device takes them, or raise `InputError`.

    This comes before they are parsed, since parsing calls whatever a `module:name` names.
    """
    values = dict(run_config)
    name = f"device {settings.shard}"
    if not settings.runs_code(is_supernode=device.files is None):
        values = {key: value for key, value in values.items() if key not in _SEARCH_PATHS}
        for key in naming_code(values, Parcel.read(device.files)):
            raise InputError(f"{key}: it is not built in, and {name} {TO_ACCEPT_CODE}")
    if demand := settings.demand:
        offered = privacy.parse(str(values.get("privacy", "none")))
        if not offered or offered.noise != "secret":
            lack = "noise from the seed" if offered else "none"
            raise InputError(f"privacy: {name} demands {demand}, and the run has {lack}")
    if settings.least_nodes and values.get("secure-aggregation") is not True:
        raise InputError(f"secure-aggregation: {name} demands it; set it to true")
    asked = str(values.get("node-evaluation")).lower()
    if settings.least_nodes and ("self" in asked or "classes" in asked):
        raise InputError(f"node-evaluation: {name} demands secure sums, and sends no own scores")
    return values
