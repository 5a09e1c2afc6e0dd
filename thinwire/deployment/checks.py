"""What a device makes sure of before it joins: its data, its clock and its connection."""

import contextlib
import socket
import ssl
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fl_app.config import load_config
from fl_app.deployment import folders
from fl_app.deployment.experiment import DeviceExperiment
from fl_app.deployment.folders import DeviceFolder, DeviceSettings
from thinwire.deployment.gate import HEALTH
from thinwire_link.common.errors import FederationError, InputError, one_line

_TIMEOUT = 20
_HEARTBEAT_SECONDS = 30
_SESSION = "session"


def check_data(device: DeviceFolder) -> str:
    """Read the device's data as a run will. Return what to say of it."""
    data = DeviceExperiment(load_config({"model": "mlp"}), device)
    info = data.node_info(data.settings.shard, data.settings.nodes)
    classes = f" of {sum(map(bool, info.labels))} classes" * data.data.task.has_classes
    found = f"{info.examples} samples{classes}, for shard {info.shard}"
    return "; ".join([found, *data.data.notes])


@dataclass(frozen=True)
class Uplink:
    """A device's way to its server.

    What a user must mend is an `InputError`, and what may pass a `FederationError`.
    """

    folder: Path
    settings: DeviceSettings

    def _trust(self) -> ssl.SSLContext | bool:
        if not self.settings.secure:
            return False
        try:
            return ssl.create_default_context(cafile=self.folder / folders.AUTHORITY)
        except OSError:
            raise InputError(f"{self.folder / folders.AUTHORITY} is missing or damaged") from None

    @property
    def _url(self) -> str:
        return f"http{'s' * self.settings.secure}://{self.settings.server}"

    def check_clock(self) -> str:
        """Reach the server, and compare the clocks. Flower refuses a signature of a wrong time."""
        server, before = self.settings.server, time.time()
        try:
            date = httpx.get(self._url + HEALTH, verify=self._trust(), timeout=_TIMEOUT).headers[
                "date"
            ]
        except (httpx.HTTPError, KeyError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = one_line(str(error).partition("verify failed: ")[2].partition(" (_")[0])
                raise InputError(
                    f"{server} does not have this federation's certificate ({cause})"
                ) from None
            raise FederationError(f"the server {server} does not answer: {error}") from None
        # The server read its clock, to the second, at some time during the request.
        there = parsedate_to_datetime(date).timestamp()
        ahead, behind = before - there - 1, there - time.time()
        if ahead > SYSTEM_TIME_TOLERANCE - 2 or behind > TIMESTAMP_TOLERANCE / 2:
            off = f"{ahead + 1:.0f} s ahead of" if ahead > 0 else f"{behind:.0f} s behind"
            raise FederationError(f"this device's clock is {off} the server's; set both by NTP")
        return f"{server} answers, and the clocks agree"

    def _client(self) -> tuple[FleetHttpClient, bytes]:
        path = self.folder / folders.NODE_KEY
        try:
            key = load_ssh_private_key(path.read_bytes(), None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
        except (OSError, ValueError, AssertionError):
            raise InputError(f"{path} is missing or damaged") from None
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        client = FleetHttpClient(
            self._url, interceptors=[signer], verify=self._trust(), timeout=_TIMEOUT
        )
        return client, public_key_to_bytes(key.public_key())

    def check_key(self) -> str:
        """Sign on and off once, which Flower allows to one holder of a registered key at a time."""
        if not self.settings.secure:
            return "none: this federation has no TLS and no authentication"
        self.sign_off()
        client, public = self._client()
        request = ActivateNodeRequest(public_key=public, heartbeat_interval=_HEARTBEAT_SECONDS)
        try:
            with client:
                node = client.ActivateNode(request).node_id
        except httpx.HTTPStatusError:
            raise FederationError(
                "the server refuses this device's key: it is not registered there, or another "
                f"device is connected as shard {self.settings.shard}, or was in the last minute"
            ) from None
        except httpx.HTTPError as error:
            raise FederationError(
                f"the server {self.settings.server} does not answer: {error}"
            ) from None
        self._session.write_text(f"{self._place} {node}")
        self.sign_off()
        return "the server accepts it"

    @property
    def _session(self) -> Path:
        return self.folder / folders.STATE / _SESSION

    @property
    def _place(self) -> str:
        """Tells this folder from a copy of it."""
        return f"{socket.gethostname()}:{self.folder.stat().st_ino}"

    def sign_off(self) -> None:
        """End this folder's last session, which after a crash Flower would keep for a minute.

        The server then also stops waiting for a reply that the crash has lost.
        """
        place, _, node = (self._session.read_text() if self._session.exists() else "").rpartition(
            " "
        )
        if place == self._place and node.isdecimal():
            with contextlib.suppress(httpx.HTTPError), self._client()[0] as client:
                client.DeactivateNode(DeactivateNodeRequest(node_id=int(node)))
