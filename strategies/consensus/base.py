"""What the servers of a relayed and of a direct consensus share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from strategies.base import ScheduledStrategy
from thinwire_link.common.errors import one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status


def mark_refused(outcomes: dict[int, Outcome], refusals: Iterable[tuple[int, int, str]]) -> None:
    """Mark each sender whose packet a receiver has refused, given (receiver, sender, reason)."""
    for receiver, sender, reason in refusals:
        if (outcome := outcomes.get(sender)) and not outcome.reason:
            reason = f"node {receiver} refused its packet: {one_line(reason)}"
            outcomes[sender] = replace(outcome, status=Status.REJECTED, reason=reason)


class PeerStrategy(ScheduledStrategy):
    """A strategy in which each node keeps its own model, and there is no global one."""

    own_models = has_peers = node_targets = True

    def _available(self) -> list[int]:
        """A node without data still mixes, and so passes its neighbours' models on."""
        idle = (Status.IDLE, Status.EMPTY)
        return [shard for shard in range(self.registry.nodes) if self._idle_status(shard) in idle]

    def _peer_metrics(self, outcomes: Mapping[int, Outcome]) -> RoundMetrics:
        return self._round_metrics(outcomes.values(), sum(o.examples for o in outcomes.values()))
