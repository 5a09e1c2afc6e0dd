"""`thinwire server`: holds the devices' streams, for one run after another."""

import asyncio
import ipaddress
import logging
import resource
from pathlib import Path
from typing import Any

import grpc

from fl_app.federation import folders
from fl_app.federation.folders import ServerSettings, split_address
from thinwire.device.checks import tls_files
from thinwire.server import hub_service
from thinwire.server.hub import Hub
from thinwire.service import log_to_terminal, sole_user, stop_on_signals
from thinwire.stream import handshake
from thinwire.stream.session import first_to_end
from thinwire_link.common.errors import FederationError

_SPARE_STREAMS = 1000
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_concurrent_streams": 1,
    # This is also TCP_USER_TIMEOUT. A device would not notice that TCP had given up during a drop.
    "grpc.keepalive_timeout_ms": 3_600_000,
    "grpc.server_handshake_timeout_ms": int(1000 * handshake.OPENING_SECONDS),
    "grpc.max_connection_idle_ms": int(1000 * handshake.OPENING_SECONDS),
}


def serve(path: Path) -> None:
    """Serve until interrupted."""
    folder = folders.server_folder(path)
    ServerSettings.read(folder)
    log_to_terminal()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each device takes a descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    with sole_user(folder):
        asyncio.run(_until_signal(folder))


async def _until_signal(folder: Path) -> None:
    stop = stop_on_signals()
    await run_hub(Hub(folder), stop)


async def run_hub(hub: Hub, stop: asyncio.Event) -> None:
    """Listen for devices and for runs, until `stop` is set."""
    settings, server = hub.settings, _listening(hub)
    await server.start()
    try:
        with hub_service.serving(hub):
            safety = "with mutual TLS" if settings.secure else "WITHOUT TLS or authentication"
            count = settings.nodes - len(hub.shut_out)
            logging.getLogger("thinwire").info(
                "Serving %d devices at %s, %s.", count, settings.server, safety
            )
            await first_to_end(hub.keep_time(), stop.wait())
    finally:
        hub.save()
        for member in hub.members.values():
            if member.connection:  # gRPC prints a traceback for each stream that it has to end.
                member.connection.cancel()
        await server.stop(grace=1)


def _listening(hub: Hub) -> Any:
    """Return a server on every interface, or on loopback if the devices are on this machine."""
    settings = hub.settings
    methods = {handshake.METHOD: grpc.stream_stream_rpc_method_handler(hub.connect)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(handshake.SERVICE, methods)],
        options=list((handshake.GRPC_OPTIONS | _OPTIONS).items()),
        maximum_concurrent_rpcs=2 * settings.nodes + _SPARE_STREAMS,
    )
    host, port = split_address(settings.server)
    address = f"{host if _is_loopback(host) else '[::]'}:{port}"
    try:
        if settings.secure:
            authority, *own = (path.read_bytes() for path in tls_files(hub.folder))
            server.add_secure_port(address, grpc.ssl_server_credentials([own], authority, True))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise FederationError(f"cannot listen on port {port}: it is in use or reserved") from None
    return server


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
