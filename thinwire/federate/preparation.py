"""`thinwire federate`: a folder for the server and for each device, with only what that needs."""

import secrets
import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.data.dataset import Dataset
from clients.shards.local_data import LocalData
from fl_app.config import Config, keys_with
from fl_app.config.types import Flag
from fl_app.experiment import Experiment, NeedsCode, examples
from fl_app.federation import demands, folders
from fl_app.federation.folders import DeviceSettings, ServerSettings, split_address
from fl_app.federation.parcel import settings_for_devices
from thinwire.federate.credentials import Authority, write_node_key
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

SERVER_PORT, PEER_PORT = 9092, 9200
_DEFAULTS = {"round-timeout": 600.0, "join-timeout": 300.0}


@dataclass(frozen=True)
class Layout:
    """Where the machines are. `devices` is empty, or has each shard's host and peer port."""

    nodes: int
    server: tuple[str, int]
    devices: Sequence[tuple[str, int]] = ()
    secure: bool = True

    @classmethod
    def of(cls, server: str, devices: Sequence[str], nodes: int, *, secure: bool) -> "Layout":
        """Read addresses. Devices that share a host get the ports that follow the usual one."""
        if devices and len(devices) != nodes:
            raise InputError(f"--devices: it names {len(devices)}, but there are {nodes} nodes")
        seen: Counter[str] = Counter()
        places = []
        for text in devices:
            host = split_address(text, PEER_PORT)[0]
            places.append(split_address(text, PEER_PORT + seen[host]))
            seen[host] += 1
        address = split_address(server, SERVER_PORT)
        if address[0] in ("0.0.0.0", "[::]"):
            raise InputError("--server: give the name or address by which the devices reach it")
        for (host, port), count in Counter([address, *places]).items():
            if count > 1:
                raise InputError(f"--devices: {host}:{port} is given twice")
        return cls(nodes, address, places, secure)


def write(
    config: Config, layout: Layout, out: Path, *, own_data: bool = False, accept_code: bool = False
) -> str:
    """Write `server/` and `device0/`, `device1/`, … into a new or empty folder.

    Return why the devices accept code, if they do.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder, and nothing is overwritten")
    if own_data:
        experiment = examples.experiment_of_example(config)
    else:
        experiment = Experiment(config.model_copy(update={"peer_links": "auto"}))
    experiment.check(layout.nodes, deployed=True)
    reason = "you gave --accept-code" if accept_code else _need_of_code(experiment)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as parent:
        (draft := Path(parent, "federation")).mkdir(mode=0o700)
        _write_members(
            config, layout, draft, own_data_file(experiment.data) * own_data, bool(reason)
        )
        _deal(experiment, layout.nodes, draft, own_data)
        draft.replace(out)
    return reason


def _need_of_code(experiment: Experiment) -> str:
    """Return why a run with the federation's own settings would send code, if it would."""
    try:
        parcel = experiment.model_parcel()
    except NeedsCode as cause:
        return f"the model needs it: {cause}"
    keys = demands.naming_code(settings_for_devices(experiment.config), parcel)
    return f"{keys[0]} names code of your own" if keys else ""


def own_data_file(data: Dataset) -> str:
    """Return the name under which a device looks for its own data."""
    return "data.npz" if data.columns is None else "data.csv"


def _settings(config: Config) -> dict[str, Any]:
    usual = Config().as_run_config()
    given = {
        k: v
        for k, v in config.as_run_config().items()
        if v != usual[k] and k not in keys_with(Flag.OF_ONE_START)
    }
    files = (
        key for key in ("schedule", "topology", "model") if notation.is_path(given.get(key, ""))
    )
    return _DEFAULTS | given | {key: str(config.path(given[key])) for key in files}


def _write_members(config: Config, layout: Layout, out: Path, data: str, code: bool) -> None:
    name, (host, port) = secrets.token_hex(8), layout.server
    settings = ServerSettings(
        id=name,
        nodes=layout.nodes,
        secure=layout.secure,
        server=f"{host}:{port}",
        devices=[f"{host}:{port}" for host, port in layout.devices],
        own_data=bool(data),
        accept_code=code or None,
        made_in=config.base_dir,
        settings=_settings(config),
    )
    (server := out / "server").mkdir()
    settings.write(server)
    authority = Authority.create(f"thinwire {name}", out) if layout.secure else None
    if authority:
        authority.admit(server, "server", [host, "127.0.0.1"])
        (server / folders.PUBLIC_KEYS).mkdir()
    for shard in range(layout.nodes):
        port = layout.devices[shard][1] if layout.devices else PEER_PORT
        folder = out / f"device{shard}"
        write_device(folder, server, settings, authority, shard=shard, port=port, data=data)


def write_device(
    folder: Path,
    server: Path,
    federation: ServerSettings,
    authority: Authority | None,
    *,
    shard: int,
    port: int,
    data: str,
) -> None:
    """Make a device's folder with its settings and keys, and register it in the `server`'s."""
    folder.mkdir()
    common = federation.model_dump(include={"id", "nodes", "secure", "server", "accept_code"})
    DeviceSettings(**common, shard=shard, peer_port=port, data=data).write(folder)
    if authority:
        authority.admit(folder, f"device{shard}", [folders.node_name(shard)])
        (server / folders.PUBLIC_KEYS / f"device{shard}.pem").write_bytes(write_node_key(folder))


def _deal(experiment: Experiment, nodes: int, out: Path, own_data: bool) -> None:
    config, plan = experiment.config, experiment.plan(nodes)
    data = examples.with_fixed_scale(experiment)
    LocalData.cut(data, plan, None, validation=True, whole_test_set=True).write(out / "server")
    extras = {"validation": config.nodes_validate, "whole_test_set": config.own_models}
    for shard in range(nodes):
        LocalData.cut(data, plan, None if own_data else shard, **extras).write(
            out / f"device{shard}"
        )


def next_steps(layout: Layout, out: Path, *, own_data: bool, code_reason: str) -> str:
    """Return what to do with the folders."""
    place, last = shlex.quote(str(out)), layout.nodes - 1
    lines = [
        f"Wrote server/ and device0/ to device{last}/ in {out}",
        "Copy each device its own folder, and no other."
        + " It holds the device's keys." * layout.secure,
        f"On {layout.server[0]}:  thinwire server {place}",
        "On each device:  thinwire device deviceN" + " --data FILE" * own_data,
        f"Then, beside the server:  thinwire run --federation {place}",
    ]
    if layout.secure:
        lines.append(f"Keep {folders.AUTHORITY_KEY} safe: only federate --add needs it.")
    if code_reason:
        lines.append(f"The devices run any code that the server sends, since {code_reason}.")
    if not layout.devices:
        lines.append("Consensus will be relayed. For direct links, give --devices.")
    if not layout.secure:
        lines.append(
            "Warning: anyone on the network can read this federation's traffic, and join it."
        )
    return "\n".join(lines)
