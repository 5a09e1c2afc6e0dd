"""A simulated fault of synchronous rounds: nodes that train off schedule and deliver late."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, Status
from thinwire_link.common.saving import Saved
from thinwire_link.server.link import ServerLink
from thinwire_link.server.updates import Update


class Delay(Saved):
    """Shards that train in rounds 1, 1 + D, 1 + 2D, …, and whose models count D `rounds` later."""

    SAVED = {"late": "late"}

    def __init__(self, shards: Collection[int] = (), rounds: int = 1) -> None:
        self.shards = shards
        self.rounds = rounds
        self.late: list[tuple[Outcome, Weights]] = []

    def _is_due(self, server_round: int) -> bool:
        return (server_round - 1) % self.rounds == 0

    def holds_back(self, shard: int) -> bool:
        """Whether a shard's model is waiting for its round."""
        return any(outcome.shard == shard for outcome, _ in self.late)

    def cohort(
        self, server_round: int, available: list[int], sample: Callable[[int, list[int]], list[int]]
    ) -> list[int]:
        """Return the shards that train: a `sample` of the prompt ones, and in turn the delayed."""
        delayed = set(self.shards).intersection(available)
        prompt = sample(server_round, [shard for shard in available if shard not in delayed])
        return sorted({*prompt, *delayed}) if self._is_due(server_round) else prompt

    def delivered(
        self, updates: Iterable[Update], server_round: int, link: ServerLink
    ) -> Iterator[Update]:
        """Yield the late updates that are due, and then the round's, without the delayed ones."""
        layout = link.settings.layout
        while self.late and self._is_due(server_round):
            outcome, model = self.late.pop(0)
            final = model if outcome.has_finished else None
            yield Update([outcome], layout.change(model, link.shared.model), final)
        for update in updates:
            if update.change is not None and update.outcomes[0].shard in self.shards:
                [outcome] = update.outcomes
                model = update.final_model or layout.applied(link.shared.model, update.change)
                self.late.append((replace(outcome, staleness=self.rounds), model))
                update = Update([Outcome(outcome.shard, Status.DELAYED, node_id=outcome.node_id)])
            yield update
            del update  # Or it would stay in memory while the next one is decoded.
