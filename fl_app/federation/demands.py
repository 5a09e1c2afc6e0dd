"""What a device's owner demands in `device.toml`, checked against the settings of a run."""

from collections.abc import Mapping
from typing import Any

from clients import privacy
from fl_app.federation.folders import DeviceSettings
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_PLAIN_TEXT = ("target", "features", "ignore", "sequence", "label", "dataset", "test-dataset")
"""A colon in these settings imports nothing."""
_SEARCH_PATHS = ("base-dir", "launcher-dir")


def accepted(run_config: Mapping[str, Any], settings: DeviceSettings) -> dict[str, Any]:
    """Return a run's settings as the device takes them, or raise `InputError`.

    This comes before they are parsed, since parsing calls whatever a `module:name` names.
    """
    values, device = dict(run_config), f"device {settings.shard}"
    if not settings.runs_code:
        values = {key: value for key, value in values.items() if key not in _SEARCH_PATHS}
        for key, text in ((k, str(v)) for k, v in values.items() if k not in _PLAIN_TEXT):
            if notation.names_a_module(text) or (key == "model" and notation.is_path(text)):
                raise InputError(f"{key}: it is not built in, and {device} lacks accept-code=true")
    if demand := settings.demand:
        offered = privacy.parse(str(values.get("privacy", "none")))
        if not offered:
            raise InputError(f"privacy: {device} demands {demand}, and the run has none")
    return values
