"""The base of `Compressed` in both of Flower's APIs."""

from typing import Any

from thinwire_link.apps.link import AppLink
from thinwire_link.protocol.link import Link


class Wrapper:
    """Stands in for a user's `strategy`, whose own attributes can be read and set through it."""

    strategy: Any
    _link: AppLink

    def __init__(self, strategy: Any, link: Link | str = "auto", **options: Any) -> None:
        vars(self).update(strategy=strategy, _link=AppLink(strategy, link, **options))

    @property
    def bytes_up(self) -> int:
        """The bytes that the nodes have sent."""
        return self._link.server.bytes_up

    @property
    def bytes_down(self) -> int:
        """The bytes that the server has sent."""
        return self._link.server.bytes_down

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.strategy, name, value)

    def __repr__(self) -> str:
        return f"Compressed({self.strategy!r})"
