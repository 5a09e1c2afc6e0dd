"""Saves a run's state between two rounds, and restores it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from flwr.app import RecordDict

from fl_app.checkpoints.checkpoint import SERVER, Checkpoint
from fl_app.checkpoints.resumption import OTHER_MODEL
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.config import Config
from fl_app.grids.run_grid import RunGrid
from strategies.registry import NodeRegistry
from thinwire_link.common.errors import FederationError, InputError, one_line
from thinwire_link.common.saving import Saved

SAVE = "query.save"
RESTORE = "query.restore"
_STATES_AT_ONCE = 16


class Checkpointer:
    """Saves the state of a simulation: the server's, and that of each node.

    Args:
        parts: The server's objects that have state, by their stored keys.
        model: The outline of the model, which must not change.
        awaited: Returns the messages whose replies must be in before the state is saved.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        grid: RunGrid,
        registry: NodeRegistry,
        parts: Mapping[str, Saved],
        *,
        model: Any,
        awaited: Callable[[], list[str]],
    ) -> None:
        self.checkpoint = checkpoint
        self.grid = grid
        self.registry = registry
        self.parts = {"registry": registry, "grid": grid, **parts}
        self.model = model
        self.awaited = awaited
        self.timer = self._timer(config.checkpoint_share)
        self._timeout = config.round_timeout

    def _timer(self, share: float) -> CheckpointTimer:
        """A simulation makes lost rounds again just as they were, so it need not save often."""
        return CheckpointTimer(share, guess=1 + self.registry.nodes / 50, gap=10)

    def after_round(self, number: int, *, last: bool, paused: bool = False) -> bool:
        """Save the state if it is time to, and say whether the rounds so far may be recorded.

        A run that its callback has `paused` is saved too.
        """
        self._save_if_due(number, urgent=paused)
        return True

    def _save_if_due(self, number: int, *, urgent: bool) -> bool:
        is_due = self.timer.is_due() or (urgent and self.timer.share > 0)
        if is_due:
            with self.timer.timing(), self.grid.housekeeping():
                self._save(number)
        return is_due

    def _save(self, number: int) -> None:
        if awaited := self.awaited():
            self.grid.collect_early(awaited, self._timeout)
        state = {name: part.snapshot() for name, part in self.parts.items()}
        nodes = self._node_states()
        try:
            self.checkpoint.save(number, chain([(SERVER, state | {"model": self.model})], nodes))
        except FederationError as error:
            logging.getLogger("flwr").warning("Round %d was not saved: %s", number, error)
        else:
            self.grid.trained.clear()

    def _node_states(self) -> Iterator[tuple[str, RecordDict]]:
        shards = [n for n, node in self.registry.node_ids.items() if node in self.grid.trained]
        for first in range(0, len(shards), _STATES_AT_ONCE):
            asked = dict.fromkeys(shards[first : first + _STATES_AT_ONCE], RecordDict())
            for shard, state in self._ask(SAVE, asked).items():
                yield f"node{shard}", state

    def _ask(self, kind: str, contents: Mapping[int, RecordDict]) -> dict[int, RecordDict]:
        replies = self.registry.ask(self.grid, kind, contents, self._timeout)
        for shard, reply in replies.items():
            if reply.has_error():
                raise FederationError(f"node {shard}: {one_line(reply.error.reason or '')}")
        return {shard: reply.content for shard, reply in replies.items()}

    def restore(self) -> bool:
        """Load the last save, if there is one, into the server and the nodes. No file changes."""
        if not (files := self.checkpoint.parts):
            return False
        with self.checkpoint.reading(files[SERVER]) as state:
            self._restore_server(state)
        shards = [shard for shard in self.registry.node_ids if f"node{shard}" in files]
        for first in range(0, len(shards), _STATES_AT_ONCE):
            states = {}
            for shard in shards[first : first + _STATES_AT_ONCE]:
                with self.checkpoint.reading(files[f"node{shard}"]) as state:
                    states[shard] = RecordDict(dict(state))
            with self.grid.housekeeping():
                self._ask(RESTORE, states)
        return True

    def _restore_server(self, state: dict[str, Any]) -> None:
        before = state["registry"]
        present = self.registry.node_ids
        infos = self.registry.infos
        if state["model"] != self.model:
            raise InputError(OTHER_MODEL)
        for shard, info in infos.items():
            if info.digest != before["infos"].get(shard, info).digest:
                raise InputError(f"node {shard} has other data than the run started with")
        for name, part in self.parts.items():
            part.restore(state[name])
        self.registry.infos |= infos
        self.grid.rename({old: present[n] for n, old in before["node_ids"].items() if n in present})


class EagerCheckpointer(Checkpointer):
    """For rounds that cannot be made again as they were. Each is recorded only once it is saved."""

    def _timer(self, share: float) -> CheckpointTimer:
        return CheckpointTimer(share)

    def after_round(self, number: int, *, last: bool, paused: bool = False) -> bool:
        """Save as often as the timer allows, and hold the rounds back in between."""
        return self._save_if_due(number, urgent=paused or last) or not self.timer.share


class DeviceCheckpointer(EagerCheckpointer):
    """Saves the server's state alone, since devices save their own."""

    def _node_states(self) -> Iterator[tuple[str, RecordDict]]:
        yield from ()
