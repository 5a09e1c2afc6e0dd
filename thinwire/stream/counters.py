"""Linux's own counts of what a TCP connection has carried. gRPC has no way to ask for them."""

import contextlib
import ipaddress
import os
import socket
import stat
import struct
import weakref
from collections.abc import Callable, Iterator

PACKET_HEADERS = 72
"""The bytes of IPv6 and of TCP with timestamps in a packet. Over IPv4 they are 52."""
_TCP_INFO = struct.Struct("=128xQII56xQ")
"""Of `struct tcp_info`, since Linux 4.19: bytes_received, segs_out, segs_in and bytes_sent."""
_watched: "weakref.WeakValueDictionary[int, SocketCounter]" = weakref.WeakValueDictionary()


class SocketCounter:
    """Reads the counters of a TCP socket that gRPC has opened in this process.

    Args:
        is_peer: Says whether a host and port are the connection's other end.
    """

    def __init__(self, is_peer: Callable[[str, int], bool]) -> None:
        self._descriptor = self._inode = -1
        self._bytes = self._packets = 0
        self._is_peer = is_peer

    def find(self) -> bool:
        """Look for the connection, and say whether there is one. Call it once."""
        for descriptor in sorted(map(int, os.listdir("/proc/self/fd")), reverse=True):
            with contextlib.suppress(OSError):
                found = os.fstat(descriptor)
                if stat.S_ISSOCK(found.st_mode) and found.st_ino not in _watched:
                    with _borrowed(descriptor) as candidate:
                        peer = candidate.getpeername()
                    if isinstance(peer, tuple) and self._is_peer(plain_host(peer[0]), peer[1]):
                        self._descriptor, self._inode = descriptor, found.st_ino
                        _watched[self._inode] = self
                        return True
        return False

    def take(self) -> tuple[int, int]:
        """Return the bytes in TCP, and the packets, of both directions since the last call."""
        with contextlib.suppress(OSError), _borrowed(self._descriptor) as connection:
            if os.fstat(connection.fileno()).st_ino == self._inode:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                if len(info) < _TCP_INFO.size:
                    return 0, 0
                received, packets_out, packets_in, sent = _TCP_INFO.unpack(info)
                new = received + sent - self._bytes
                packets = (packets_out + packets_in - self._packets) % 2**32
                self._bytes, self._packets = self._bytes + new, self._packets + packets
                return new, packets
        return 0, 0

    def discard_on_close(self) -> None:
        """Keep the kernel from sending what is left, uncounted, once the socket has been closed."""
        with contextlib.suppress(OSError), _borrowed(self._descriptor) as connection:
            if os.fstat(connection.fileno()).st_ino == self._inode:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def kernel_counts() -> bool:
    """Whether this kernel has the counters. Without them, every count is 0."""
    with socket.socket() as unused:
        info = unused.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return len(info) == _TCP_INFO.size


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as copy:
        yield copy


def plain_host(address: str) -> str:
    """Return an IP address in one spelling.

    >>> plain_host("[::ffff:10.0.0.5]"), plain_host("fe80::1%eth0")
    ('10.0.0.5', 'fe80::1')
    """
    host = ipaddress.ip_address(address.strip("[]").partition("%")[0])
    return str(getattr(host, "ipv4_mapped", None) or host)
