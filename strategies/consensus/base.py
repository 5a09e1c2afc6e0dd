"""What the servers of a relayed and of a direct consensus share."""

from collections.abc import Mapping
from dataclasses import replace

from strategies.base import NamedStrategy
from strategies.consensus.messages import Report
from thinwire_link.common import records
from thinwire_link.common.errors import one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic


class PeerStrategy(NamedStrategy):
    """A strategy in which each node keeps its own model, and there is no global one."""

    own_models = has_peers = node_targets = True

    def _available(self) -> list[int]:
        """A node without data still mixes, and so passes its neighbours' models on."""
        idle = (Status.IDLE, Status.EMPTY)
        return [shard for shard in range(self.registry.nodes) if self._idle_status(shard) in idle]

    def _node_id(self, shard: int) -> int:
        """Traffic is kept by node id, which a device that is cut off from the server lacks."""
        return self.registry.node_ids.get(shard, -2 - shard)

    def _metrics_of(
        self,
        reports: Mapping[int, Report],
        faults: Mapping[int, Outcome],
        traffic: dict[int, Traffic],
    ) -> RoundMetrics:
        """Return a round's metrics, from the shards' reports and the outcomes of those without."""
        outcomes = {**faults, **{n: self._outcome(n, report) for n, report in reports.items()}}
        for shard, report in reports.items():
            own = traffic.setdefault(self._node_id(shard), Traffic())
            own.coding_seconds = report.seconds
            own.add_budget(report.budget, report.needed)
            if report.finished:
                self.finished.add(shard)
            for sender, why in zip(report.refused, report.reasons, strict=False):
                if sender in outcomes and not outcomes[sender].reason:
                    reason = f"node {shard} refused its packet: {one_line(why)}"
                    outcomes[sender] = replace(
                        outcomes[sender], status=Status.REJECTED, reason=reason
                    )
            for other in (n for n in report.absent if 0 <= n < self.registry.nodes):
                missing = Outcome(other, Status.MISSING, f"node {shard} could not reach it")
                outcomes.setdefault(other, missing)
        metrics = self._round_metrics(outcomes.values())
        metrics.traffic = dict(traffic)
        return metrics

    def _outcome(self, shard: int, report: Report) -> Outcome:
        examples = report.metrics.get(records.NUM_EXAMPLES)
        status = Status.DROPPED if report.dropped else self._idle_status(shard)
        reason = one_line(report.problem)
        if reason or isinstance(examples, int):
            status = Status.REJECTED if reason else Status.TRAINED
        if report.absent and not reason:
            reason = f"it mixed without shards {one_line(str(report.absent), 100)}"
        count = examples if isinstance(examples, int) else 0
        node = self._node_id(shard)
        return Outcome(shard, status, reason, node, count, report.metrics, {}, report.staleness)
