"""`thinwire federate --add` and `--remove`: a federation's devices change while it runs."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from clients.data import load
from clients.shards.local_data import LocalData
from fl_app import migration
from fl_app.config import load_config
from fl_app.experiment import Experiment
from fl_app.federation import folders
from fl_app.federation.folders import ServerSettings, server_folder, split_address
from fl_app.grids.hub_client import HubClient
from strategies.registry import MAX_NODES
from thinwire.federate.credentials import Authority
from thinwire.federate.preparation import PEER_PORT, own_data_file, write_device
from thinwire_link.common.errors import FederationError, InputError


@contextlib.contextmanager
def _changing(path: Path) -> Iterator[tuple[Path, ServerSettings]]:
    """Give the server's folder and settings. Afterwards a running server has seen the change."""
    ServerSettings.read(server := server_folder(path))
    (server / folders.STATE).mkdir(exist_ok=True)
    with FileLock(server / folders.STATE / "members.lock"):
        yield server, ServerSettings.read(server)
    with contextlib.suppress(FederationError), contextlib.closing(HubClient(server)) as hub:
        hub.call("status")


def add(path: Path, host: str, *, own_data: bool = False, accept_code: bool = False) -> str:
    """Write the next device's folder beside the server's, and return what to do with it."""
    with _changing(path) as (server, settings):
        shard, own_data = settings.nodes, own_data or settings.own_data
        if (folder := server.parent / f"device{shard}").exists():
            raise InputError(f"{folder} exists, and nothing is overwritten")
        if shard >= MAX_NODES:
            raise InputError(f"--add: a federation has at most {MAX_NODES} devices")
        authority = Authority.read(server) if settings.secure else None
        name, port = _address(host, settings)
        local_data = _local_data(server, settings, own_data)
        addresses = [*settings.devices, f"{name}:{port}"] if settings.devices else []
        settings = settings.model_copy(update={"nodes": shard + 1, "devices": addresses})
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=server.parent) as parent:
            data = own_data_file(local_data.data) * own_data
            draft = Path(parent, folder.name)
            given = settings.model_copy(update={"accept_code": True}) if accept_code else settings
            write_device(draft, server, given, authority, shard=shard, port=port, data=data)
            local_data.write(draft)
            draft.replace(folder)
        settings.write(server)
    lines = [
        f"Wrote {folder}. Copy it to {name}, and start there:",
        f"  thinwire device {folder.name}" + " --data FILE" * own_data,
        "It takes part from the next new run on.",
    ]
    if given.accept_code:
        lines.append("It runs any code that the server sends.")
    if not own_data:
        lines.append(
            f"Its {local_data.own} samples are the last of {shard + 1} shards. The other devices "
            "keep theirs, and so may have these too; for new samples, give --own-data."
        )
    return "\n".join(lines)


def _address(text: str, settings: ServerSettings) -> tuple[str, int]:
    """Return a new device's host and peer port, which by default is the first that is free."""
    kept = [address for n, address in enumerate(settings.devices) if n not in settings.removed]
    taken, port = set(map(split_address, [settings.server, *kept])), PEER_PORT
    while (split_address(text, PEER_PORT)[0], port) in taken:
        port += 1
    if (address := split_address(text, port)) in taken:
        raise InputError(f"--add: {text} is the address of another member")
    return address


def _local_data(server: Path, settings: ServerSettings, own_data: bool) -> LocalData:
    config = load_config(settings.settings | {"base-dir": settings.made_in})
    known = LocalData.read(server, migration.description)
    extras = {"validation": config.nodes_validate, "whole_test_set": config.own_models}
    if own_data:
        return LocalData.cut(known.data, known.plan(None, 1), None, **extras)
    if known.data.is_private:
        raise InputError("--add: a further shard would repeat private samples; give --own-data")
    try:
        options = config.data_options(json.dumps(known.data.description()))
        experiment = Experiment(config, load(config.data_source, options))
        plan = experiment.plan(settings.nodes + 1)
        if experiment.data.digest != known.data.digest:
            raise InputError(f"{config.dataset} is not what the federation was made from")
    except InputError as error:
        advice = "a device that brings its samples needs --own-data"
        raise InputError(f"--add: no further shard can be dealt ({error}); {advice}") from None
    data = replace(experiment.data, scaling=known.data.scaling, full_scale=known.data.full_scale)
    return LocalData.cut(data, plan, settings.nodes, **extras)


def remove(path: Path, shard: int) -> str:
    """Shut a device out, and return what to tell the user."""
    with _changing(path) as (server, settings):
        if not 0 <= shard < settings.nodes:
            raise InputError(f"--remove: the devices are 0 to {settings.nodes - 1}, not {shard}")
        removed = sorted({*settings.removed, shard})
        settings.model_copy(update={"removed": removed}).write(server)
        (server / folders.PUBLIC_KEYS / f"device{shard}.pem").unlink(missing_ok=True)
    caveat = "" if settings.secure else " Without TLS, it could still claim another shard."
    return (
        f"Device {shard} is removed. The server and its neighbours refuse it from now on.{caveat}"
    )
