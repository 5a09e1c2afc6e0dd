"""What the server's ends of a relayed and of a direct consensus share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from strategies.base import ScheduledStrategy
from thinwire_link.common import records
from thinwire_link.common.errors import one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status


def blame(outcomes: dict[int, Outcome], refusals: Iterable[tuple[int, int, str]]) -> None:
    """Mark each sender whose packet a receiver has refused, given (receiver, sender, reason)."""
    for receiver, sender, reason in refusals:
        if (outcome := outcomes.get(sender)) and not outcome.reason:
            reason = f"node {receiver} refused its packet: {one_line(reason)}"
            outcomes[sender] = replace(outcome, status=Status.REJECTED, reason=reason)


class Leaderless(ScheduledStrategy):
    """A strategy without a global model."""

    def _ready(self) -> list[int]:
        """A node without data still mixes, and so passes its neighbours' models on."""
        resting = (Status.IDLE, Status.EMPTY)
        return [shard for shard in range(self.registry.nodes) if self._rest(shard) in resting]

    def _round_metrics(self, heard: Mapping[int, Outcome]) -> RoundMetrics:
        outcomes = [heard.get(n) or Outcome(n, self._rest(n)) for n in range(self.registry.nodes)]
        metrics = RoundMetrics({records.NUM_EXAMPLES: sum(o.examples for o in outcomes)}, outcomes)
        metrics.all_finished = bool(self.finished) and not self._ready()
        return metrics
