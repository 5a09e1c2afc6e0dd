"""Lets a wrapper stand in for a strategy of the user's, whatever that has added to Flower's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ROUND_METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class Forwarding:
    """Passes the attributes that a wrapper lacks on to its `strategy`, to be read and to be set."""

    strategy: Any

    def _forward_from_now_on(self) -> None:
        self._shadows: dict[str, Callable] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = "_shadows" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if own or not hasattr(self.strategy, name):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def _in_its_place(self) -> AbstractContextManager[None]:
        """Have the strategy's own calls of a round's four methods come to the wrapper's."""
        return self._shadowing({name: getattr(self, name) for name in _ROUND_METHODS})

    def _inner(self, method: str, *args: Any) -> Any:
        """Call the strategy's own method, even while the wrapper is `_in_its_place`."""
        with self._shadowing({}):
            result = getattr(self.strategy, method)(*args)
            return list(result) if method.startswith("configure") else result

    @contextmanager
    def _shadowing(self, methods: dict[str, Callable]) -> Iterator[None]:
        attributes, before = vars(self.strategy), self._shadows

        def put(new: dict[str, Callable]) -> None:
            for name in self._shadows:
                attributes.pop(name, None)
            attributes.update(new)
            self._shadows = new

        put(methods)
        try:
            yield
        finally:
            put(before)
