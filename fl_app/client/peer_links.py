"""Direct links between devices: gRPC, with a certificate of the federation at both ends."""

import json
import logging
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from fl_app.federation import pipe
from fl_app.federation.folders import AUTHORITY, CERTIFICATE, TLS_KEY, DeviceSettings, node_name
from strategies.consensus.direct.fetching import RemovedError
from strategies.consensus.direct.outbox import Outbox
from strategies.consensus.direct.requests import Request
from thinwire_link.common.errors import FederationError, PayloadError
from thinwire_link.entropy.wire import Reader, varint

SERVICE, METHOD = "thinwire.Peer", "Fetch"
MAX_REQUEST = 128
_THREADS = 64
_BOTH_ENDS = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1 << 20}
_SERVER = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_REQUEST,
    "grpc.http2.min_ping_interval_without_data_ms": 10_000,
}
_CLIENT = {
    "grpc.enable_http_proxy": 0,
    "grpc.keepalive_time_ms": 25_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 3000,
}


class PeerLinks:
    """A device's listening port, and its channels to the neighbours at `addresses`.

    A request begins with the run's `key` and the requester's shard. An answer may have `max_answer`
    bytes. Without `settings.secure` there is no TLS, and the shard is not verified.
    """

    def __init__(
        self,
        folder: Path,
        settings: DeviceSettings,
        key: bytes,
        addresses: Mapping[int, str],
        max_answer: int,
    ) -> None:
        self._settings, self._key, self._max_answer = settings, key, min(max_answer, 2**31 - 1)
        files = (AUTHORITY, TLS_KEY, CERTIFICATE) if settings.secure else ()
        self._pems = [(folder / name).read_bytes() for name in files]
        self._channels = {shard: self._channel(shard, to) for shard, to in addresses.items()}
        self._server: Any = None
        self._removed = folder / pipe.STATE / pipe.REMOVED

    def _refuse_removed(self, shard: int) -> None:
        """The list is read each time, so that a device is cut off as soon as the server says so."""
        if self._removed.exists() and shard in json.loads(self._removed.read_bytes()):
            raise RemovedError(f"node {shard} has been removed from the federation")

    def _channel(self, shard: int, address: str) -> Any:
        options = _BOTH_ENDS | _CLIENT | pipe.PATIENT_TLS
        options["grpc.max_receive_message_length"] = self._max_answer
        target = f"dns:///{address}"
        if not self._pems:
            return grpc.insecure_channel(target, list(options.items()))
        name = ("grpc.ssl_target_name_override", node_name(shard))
        return grpc.secure_channel(
            target, grpc.ssl_channel_credentials(*self._pems), [*options.items(), name]
        )

    def ask(self, shard: int, request: bytes, timeout: float) -> bytes:
        """Return a neighbour's answer."""
        self._refuse_removed(shard)
        call = self._channels[shard].unary_unary(f"/{SERVICE}/{METHOD}")
        try:
            answer = call(self._key + varint(self._settings.shard) + request, timeout=timeout)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise PayloadError(f"it has more than {self._max_answer} bytes") from None
            raise FederationError(f"node {shard}: {error.details()}") from None
        self._refuse_removed(shard)
        return bytes(answer)

    def serve(self, outbox: Outbox, receivers: Collection[int]) -> None:
        """Answer the `receivers` from the outbox, and nobody else."""

        def fetch(data: bytes, call: Any) -> bytes:
            try:
                shard, request = self._admitted(data, call.peer_identities() or (), receivers)
                self._refuse_removed(shard)
                answer = outbox.answer(shard, request)
                self._refuse_removed(shard)
            except (PayloadError, RemovedError) as error:
                logging.getLogger("flwr").warning("Refused %s: %s", call.peer(), error)
                call.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
            return answer.to_bytes()

        methods = {METHOD: grpc.unary_unary_rpc_method_handler(fetch)}
        self._server = server = grpc.server(
            ThreadPoolExecutor(_THREADS),
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=list({**_BOTH_ENDS, **_SERVER}.items()),
        )
        address = f"[::]:{self._settings.peer_port}"
        try:
            if self._pems:
                authority, *own = self._pems
                credentials = grpc.ssl_server_credentials(
                    [own], authority, require_client_auth=True
                )
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise FederationError(f"its peer-port {self._settings.peer_port} is in use") from None
        server.start()

    def _admitted(
        self, data: bytes, names: Collection[bytes], receivers: Collection[int]
    ) -> tuple[int, Request]:
        reader = Reader(data)
        if reader.take(len(self._key)) != self._key:
            raise PayloadError("it asks for another run")
        shard = reader.varint()
        if self._pems and node_name(shard).encode() not in names:
            raise PayloadError(f"its certificate is not that of node {shard}")
        if shard not in receivers:
            raise PayloadError(f"node {shard} is no neighbour in this run")
        return shard, Request.from_bytes(bytes(reader.rest()))

    def close(self) -> None:
        """Stop listening, and drop the channels."""
        if self._server:
            self._server.stop(grace=None).wait()
        for channel in self._channels.values():
            channel.close()
