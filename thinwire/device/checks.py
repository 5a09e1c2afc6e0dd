"""Checks a device's folder and data, in a process of its own so that the device stays small.

    python -m thinwire.device.checks FOLDER DATA

The last line that it prints is a `Checked`, as JSON.
"""

import ssl
import sys
from pathlib import Path

from cryptography import x509
from pydantic import ValidationError

from clients.data import tables
from clients.privacy import DPSGD
from clients.privacy.accounting import epsilon
from fl_app.client import health
from fl_app.client.privacy_budget import read_ledger
from fl_app.config import load_config
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation import folders, installation
from fl_app.federation.device_report import Health
from fl_app.federation.folders import DeviceFolder, DeviceSettings
from fl_app.shelf import TASK, Shelf
from strategies.text_file import read_json
from thinwire.device import allowance
from thinwire.device.connection import Identity
from thinwire.device.program import Checked
from thinwire.stream.counters import kernel_counts
from thinwire_link.common.errors import InputError, ThinwireError


def check(device: DeviceFolder) -> Checked:
    """Read a device's settings, keys and data as a run will."""
    settings = DeviceSettings.read(device.folder)
    identity = identity_of(device.folder)
    if (usage := device.folder / folders.STATE / allowance.FILE).exists():
        try:
            allowance.Usage.model_validate_json(usage.read_bytes())
        except ValidationError:
            raise InputError(f"{usage} is damaged; without it, the month starts at 0") from None
    limit = round(1e6 * (settings.monthly_megabytes or 0))
    if limit and not kernel_counts():
        raise InputError("monthly-megabytes: counting the bytes takes Linux 4.19 or later")
    for shelf in Shelf.all_of(device.folder):  # A switch may have been cut short.
        shelf.obey(shelf.orders())
    found = health.measure(device)
    described = trouble = ""
    try:
        described = _described(device)
    except InputError as error:
        if not (str(error).startswith("data:") and _has_log(device)):
            raise
        trouble = str(error)
        found = Health(trouble=health.UNREADABLE)
    found.write(device.folder)
    return Checked(
        identity=identity,
        limit=limit,
        runs_code=settings.runs_code(),
        data=described,
        trouble=trouble,
        privacy=_privacy(device.folder, settings),
    )


def _has_log(device: DeviceFolder) -> bool:
    """Whether the device's data is a table that exists, and so may well be readable later."""
    is_table = read_json(device.folder / TASK).get("columns")
    return bool(is_table) and tables.is_log(Path(device.own_data))


def _privacy(folder: Path, settings: DeviceSettings) -> str:
    """Return what the device has spent, if it has a ledger or a demand."""
    steps, demand = read_ledger(folder).all_steps, settings.demand
    delta = (demand or DPSGD()).delta
    spent = f"ε={epsilon(steps, delta):.3g} spent in all runs, at δ={delta:g}"
    return f"{spent}; the limit is ε={demand.epsilon:g}" if demand else spent * bool(steps)


def identity_of(folder: Path) -> Identity:
    """Return what a device's folder says of its link."""
    settings = DeviceSettings.read(folder)
    return Identity(
        federation=settings.id,
        shard=settings.shard,
        server=settings.server,
        tls=tls_files(folder) if settings.secure else [],
        keep_alive=settings.keep_alive or 0,
        version=installation.version(),
        valid=_validity(folder) if settings.secure else None,
    )


def _validity(folder: Path) -> tuple[float, float]:
    authority = x509.load_pem_x509_certificate((folder / folders.AUTHORITY).read_bytes())
    return authority.not_valid_before_utc.timestamp(), authority.not_valid_after_utc.timestamp()


def tls_files(folder: Path) -> list[Path]:
    """Return the authority's certificate, and a member's key and certificate, if they are sound."""
    paths = [folder / name for name in (folders.AUTHORITY, folders.TLS_KEY, folders.CERTIFICATE)]
    for path in (path for path in paths if not path.is_file()):
        raise InputError(f"{folder} has no {path.name}")
    try:
        ssl.create_default_context(cafile=paths[0]).load_cert_chain(paths[2], paths[1])
    except OSError:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"{folder}: one of {names} is damaged; copy the folder again") from None
    return paths


def _described(device: DeviceFolder) -> str:
    data = DeviceExperiment(load_config({"model": "mlp"}), device)
    info = data.node_info(data.settings.shard, data.settings.nodes)
    classes = f" of {sum(map(bool, info.labels))} classes" * data.data.task.has_classes
    found = f"{info.examples} samples{classes}, for shard {info.shard}"
    return "; ".join([found, *data.data.notes])


if __name__ == "__main__":
    try:
        result = check(DeviceFolder(Path(sys.argv[1]), sys.argv[2]))
    except (ThinwireError, OSError) as error:
        result = Checked(problem=str(error))
    print(f"\n{result.model_dump_json()}")
