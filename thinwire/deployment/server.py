"""`thinwire server`: Flower's SuperLink behind a `Gate`, with the federation's keys registered."""

import ipaddress
import logging
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app

from fl_app.deployment import folders
from fl_app.deployment.folders import ServerSettings, split_address
from fl_app.run_folder import atomic
from simulations.engines.attachment import PORT_FILE, sole_user
from simulations.engines.environment import service_environment
from thinwire.deployment.gate import Gate
from thinwire_link.common.errors import FederationError, InputError

_KEEP_ALIVE_SECONDS = 120
_HEARTBEAT_SECONDS = 30


def serve(path: Path) -> None:
    """Serve until interrupted."""
    folder = folders.server_folder(path)
    settings = ServerSettings.read(folder)
    tls = _tls_files(folder) if settings.secure else {}
    with (
        sole_user(folder),
        _public(settings.server) as public,
        _listening("127.0.0.1", 0) as private,
    ):
        home = folder / folders.STATE / "flwr"
        shutil.rmtree(home, ignore_errors=True)
        os.environ.update(service_environment(home))
        port = private.getsockname()[1]
        app = _superlink(port, tls, sorted((folder / folders.PUBLIC_KEYS).glob("*.pem")))
        with atomic.replacing(folder / folders.STATE / PORT_FILE) as draft:
            draft.write_text(str(port))
        safety = "with TLS and node authentication" if tls else "WITHOUT TLS or authentication"
        print(f"Serving {settings.nodes} devices at {settings.server}, {safety}.", flush=True)
        config = uvicorn.Config(
            Gate(app, port),
            ssl_certfile=tls.get("ssl_certfile"),
            ssl_keyfile=tls.get("ssl_keyfile"),
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            log_level="critical",
            ws="none",
            access_log=False,
            date_header=False,
            server_header=False,
            proxy_headers=False,
        )
        uvicorn.Server(config).run([public, private])


def _tls_files(folder: Path) -> dict[str, str]:
    names = (folders.AUTHORITY, folders.CERTIFICATE, folders.TLS_KEY)
    for name in (name for name in names if not (folder / name).is_file()):
        raise InputError(f"{folder} has no {name}")
    keys = ("ssl_ca_certfile", "ssl_certfile", "ssl_keyfile")
    return {key: str(folder / name) for key, name in zip(keys, names, strict=True)}


def _public(address: str) -> socket.socket:
    """Listen on every interface, unless the devices are on this machine."""
    host, port = split_address(address)
    bare = "127.0.0.1" if host == "localhost" else host.strip("[]")
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return _listening(bare if _is_loopback(bare) else everywhere, port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False  # A name.


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise FederationError(f"cannot listen on port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _superlink(port: int, tls: dict[str, str], keys: list[Path]) -> Any:
    """Return the app of `flower-superlink`. Its ServerApps reach it at `port`."""
    flags = [f"--{key.replace('_', '-')}={path}" for key, path in tls.items()]
    flags += [
        "--enable-supernode-auth" if tls else "--insecure",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    sys.argv = ["flower-superlink", *flags]  # Flower reads its options from nowhere else.
    app = create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
    logging.getLogger("flwr").addFilter(_is_news)
    for path in keys if tls else ():
        state = app.state.linkstate_factory.state()
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, path.read_bytes(), _HEARTBEAT_SECONDS)
    return app


def _is_news(record: logging.LogRecord) -> bool:
    """Flower logs several lines for each message. Nodes that come and go are worth one."""
    return record.levelno > logging.INFO or "ctivated node" in record.getMessage()
