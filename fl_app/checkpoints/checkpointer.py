"""Saves a run between two rounds, and brings it back there."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from flwr.app import Message, RecordDict

from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.config import Config
from fl_app.server.steady_grid import SteadyGrid
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError, one_line
from thinwire_link.common.saving import Saved

SAVE, RESTORE = "query.save", "query.restore"
_SERVER, _NODE = "server", "node"
_STATES_AT_ONCE = 16


class Checkpointer:
    """Holds the server's `parts`, and in simulation the nodes' states too. Devices keep their own.

    `model` describes the model, which must not change. `arrivals` are an asynchronous server's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        grid: SteadyGrid,
        registry: NodeRegistry,
        parts: Mapping[str, Saved],
        *,
        model: Any,
        awaited: Callable[[], list[str]],
        deployed: bool,
    ) -> None:
        self.checkpoint, self.grid, self.registry = checkpoint, grid, registry
        self.parts = {"roster": registry, "grid": grid, **parts}
        self.model, self.awaited, self.deployed = model, awaited, deployed
        # A simulation makes lost rounds again just as they were, so it need not save often.
        share = config.checkpoint_share
        self.timer = (
            CheckpointTimer(share)
            if deployed
            else CheckpointTimer(share, guess=1 + registry.nodes / 50, gap=10)
        )
        self._timeout = config.round_timeout

    def after_round(self, number: int, *, last: bool) -> bool:
        """Save the state if that is affordable. Say whether the rounds so far may be recorded.

        Devices cannot make a round again as it was, so there it is recorded only once it is saved.
        """
        careful = self.deployed and self.timer.share > 0
        if due := self.timer.is_due() or (careful and last):
            self._save(number)
        return due or not careful

    def _save(self, number: int) -> None:
        with self.timer.timing():
            if awaited := self.awaited():
                self.grid.collect_early(awaited, self._timeout)
            state = {name: part.snapshot() for name, part in self.parts.items()}
            nodes = () if self.deployed else self._node_states()
            try:
                self.checkpoint.save(
                    number, chain([(_SERVER, state | {"model": self.model})], nodes)
                )
            except FederationError as error:
                logging.getLogger("flwr").warning("Round %d was not saved: %s", number, error)
            else:
                self.grid.trained.clear()

    def _node_states(self) -> Iterator[tuple[str, RecordDict]]:
        shards = [n for n, node in self.registry.node_ids.items() if node in self.grid.trained]
        for first in range(0, len(shards), _STATES_AT_ONCE):
            asked = dict.fromkeys(shards[first : first + _STATES_AT_ONCE], RecordDict())
            for shard, state in self._ask(SAVE, asked).items():
                yield f"{_NODE}{shard}", state

    def _ask(self, kind: str, contents: Mapping[int, RecordDict]) -> dict[int, RecordDict]:
        messages = [Message(c, self.registry.node_ids[n], kind) for n, c in contents.items()]
        pairs = records.paired(
            messages, self.grid.send_and_receive(messages, timeout=self._timeout)
        )
        replies = {shard: reply for shard, (_, reply) in zip(contents, pairs, strict=True)}
        for shard, reply in replies.items():
            if reply.has_error():
                raise FederationError(f"node {shard}: {one_line(reply.error.reason or '')}")
        return {shard: reply.content for shard, reply in replies.items()}

    def restore(self) -> bool:
        """Go back to the last save, with the nodes that the roster has now. Say if there is one."""
        files = self.checkpoint.parts
        if saved := files.pop(_SERVER, None):
            with self.checkpoint.reading(saved) as state:
                self._restore_server(state)
            self._restore_nodes({int(name.removeprefix(_NODE)): f for name, f in files.items()})
        self.checkpoint.rewind_tables()
        return bool(saved)

    def _restore_server(self, state: dict[str, Any]) -> None:
        before, present, infos = state["roster"], self.registry.node_ids, self.registry.infos
        if state["model"] != self.model:
            raise InputError("model: its layers or shapes are not those that the run started with")
        if before["nodes"] != self.registry.nodes:
            raise InputError(f"nodes: the run has {before['nodes']}, not {self.registry.nodes}")
        for shard, info in infos.items():
            if info.digest != before["hellos"][shard].digest:
                raise InputError(f"node {shard} has other data than the run started with")
        for name, part in self.parts.items():
            part.restore(state[name])
        self.registry.infos |= infos
        self.grid.rename({old: present[n] for n, old in before["node_ids"].items() if n in present})

    def _restore_nodes(self, files: Mapping[int, str]) -> None:
        shards = [shard for shard in files if shard in self.registry.node_ids]
        for first in range(0, len(shards), _STATES_AT_ONCE):
            states = {}
            for shard in shards[first : first + _STATES_AT_ONCE]:
                with self.checkpoint.reading(files[shard]) as state:
                    states[shard] = state
            self._ask(RESTORE, states)
