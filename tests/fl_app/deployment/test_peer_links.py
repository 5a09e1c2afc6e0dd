"""Real gRPC on loopback, with the certificates that `thinwire federate` writes."""

import contextlib
import socket
import threading
import time

import grpc
import pytest

from fl_app.client.peer_links import METHOD, SERVICE, PeerLinks
from fl_app.federation import pipe
from fl_app.federation.folders import DeviceSettings, node_name
from simulations.engines.superlink import free_ports
from strategies.consensus.direct.outbox import Outbox
from strategies.consensus.direct.requests import Answer, Request
from strategies.consensus.peer.packets import OutgoingPacket
from strategies.consensus.peer.stages import StageOutput
from thinwire.federate.credentials import Authority
from thinwire.stream import handshake
from thinwire_link.common.errors import FederationError, PayloadError

KEY, REQUEST = b"run-key!", Request(4, 4).to_bytes()


@pytest.fixture
def member(tmp_path, tmp_path_factory):
    """Device 0 serves device 1. Gives a function that makes the links of one that asks it."""
    ours, [port], outbox = (
        Authority.create("ours", tmp_path_factory.mktemp("ours")),
        free_ports(1),
        Outbox(1),
    )
    outbox.put(4, [1], StageOutput(None, [OutgoingPacket([1], b"x" * 2000, 9)]))

    def make(shard, *, name=None, stranger=False, key=KEY, limit=10_000, asked=0, through=port):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        authority = Authority.create("theirs", folder) if stranger else ours
        authority.admit(folder, "device", [node_name(shard if name is None else name)])
        if authority is not ours:  # An outsider still trusts the device.
            (folder / "ca.pem").write_bytes((tmp_path / "0" / "ca.pem").read_bytes())
        settings = DeviceSettings(id="", nodes=3, server="a:1", shard=shard, peer_port=port)
        links = PeerLinks(folder, settings, key, {asked: f"127.0.0.1:{through}"}, limit)
        return stack.enter_context(contextlib.closing(links))

    with contextlib.ExitStack() as stack:
        make(0).serve(outbox, [1])
        make.port, make.authority = port, (tmp_path / "0" / "ca.pem").read_bytes()
        yield make


@pytest.mark.parametrize(("folder", "removed"), [("0", 1), ("1", 0)])
def test_a_removed_neighbour_is_neither_answered_nor_asked(member, tmp_path, folder, removed):
    (links := member(1)).ask(0, REQUEST, 5)
    (tmp_path / folder / "state").mkdir()
    (tmp_path / folder / "state/removed.json").write_text(f"[{removed}]")
    with pytest.raises(FederationError, match=f"node {removed} has been removed"):
        links.ask(0, REQUEST, 5)


def test_a_neighbour_is_answered(member):
    assert Answer.from_bytes(member(1).ask(0, REQUEST, 5)) == Answer(4, 4, 9, (b"x" * 2000,))


@pytest.mark.parametrize(
    ("shard", "options", "cause"),
    [
        (2, {}, "node 2 is no neighbour"),
        (1, {"name": 2}, "its certificate is not that of node 1"),
        (1, {"key": b"earlier!"}, "it asks for another run"),
        (1, {"stranger": True}, "node 0: "),
    ],
)
def test_anyone_else_is_refused(member, shard, options, cause):
    with pytest.raises(FederationError, match=cause):
        member(shard, **options).ask(0, REQUEST, 5)
    assert member(1).ask(0, REQUEST, 5)


def test_a_client_without_a_certificate_is_refused(member):
    address, name = f"127.0.0.1:{member.port}", [("grpc.ssl_target_name_override", node_name(0))]
    trusting = grpc.secure_channel(address, grpc.ssl_channel_credentials(member.authority), name)
    for channel in (grpc.insecure_channel(address), trusting):
        with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            channel.unary_unary(f"/{SERVICE}/{METHOD}")(KEY + b"\x01" + REQUEST, timeout=5)


def test_a_device_at_another_ones_address_is_not_believed(member):
    with pytest.raises(FederationError, match="node 2: "):
        member(1, asked=2).ask(2, REQUEST, 5)


def test_what_is_too_long_or_senseless_is_refused(member):
    with pytest.raises(PayloadError, match="more than 1000 bytes"):
        member(1, limit=1000).ask(0, REQUEST, 5)
    with pytest.raises(PayloadError):
        member(1).ask(0, REQUEST + bytes(200), 5)
    with pytest.raises(FederationError, match="cut short"):
        member(1).ask(0, REQUEST[:-1], 5)


def test_a_port_in_use_is_named(member):
    with pytest.raises(FederationError, match=f"peer-port {member.port} is in use"):
        member(1).serve(Outbox(1), [])


@pytest.mark.parametrize(("patience", "connects"), [(None, True), (200, False)])
def test_a_slow_handshake_has_the_patience_of_the_servers_link(
    member, monkeypatch, patience, connects
):
    """gRPC never gives an attempt less than its first pause of a second."""
    assert list(pipe.PATIENT_TLS.values()) == [1000 * handshake.OPENING_SECONDS]
    if patience:
        monkeypatch.setitem(pipe.PATIENT_TLS, *pipe.PATIENT_TLS, patience)

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)

    def relay():
        with (
            listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", member.port)) as far,
        ):
            time.sleep(1.5)
            threading.Thread(target=copy, args=(far, near), daemon=True).start()
            copy(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        links = member(1, through=listener.getsockname()[1])
        with contextlib.nullcontext() if connects else pytest.raises(FederationError):
            assert links.ask(0, REQUEST, 20)
