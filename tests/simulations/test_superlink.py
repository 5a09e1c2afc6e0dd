import socket

import pytest

from simulations.engines import superlink
from thinwire_link.common.errors import FederationError


def test_a_free_port_is_none_that_the_system_hands_out():
    ports = superlink.free_ports(50)
    assert len(set(ports)) == 50
    assert 20_000 <= min(ports) < max(ports) < 32_768


def test_a_port_in_use_is_not_free(monkeypatch):
    taken, free = superlink.free_ports(2)
    monkeypatch.setattr(superlink, "_PORTS", [taken, free])
    with socket.create_server(("127.0.0.1", taken)):
        assert superlink.free_ports(1) == [free]
        with pytest.raises(FederationError, match="cannot listen"):
            superlink.free_ports(2)
