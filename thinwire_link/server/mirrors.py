"""Earlier names, for the asynchronous server."""

from thinwire_link.protocol.frames import frame_size
from thinwire_link.server.node_replicas import NodeReplicas as Mirrors

__all__ = ["Mirrors", "frame_size"]
