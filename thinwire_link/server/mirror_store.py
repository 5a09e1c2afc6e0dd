"""Earlier names, for the asynchronous server."""

from thinwire_link.replica import Replica as Mirror
from thinwire_link.server.replica_store import ReplicaStore as MirrorStore

__all__ = ["Mirror", "MirrorStore"]
