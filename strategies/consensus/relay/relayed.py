"""A node's part in a relayed consensus, in which the server carries the packets."""

from flwr.app import MetricRecord, RecordDict

from strategies.consensus import messages
from strategies.consensus.messages import StageReport
from strategies.consensus.peer.stages import StageRunner
from strategies.registry import MAX_NODES
from thinwire_link.common import records


class RelayedStage(StageRunner):
    """Runs the stage that one message from the relay asks for."""

    def answer(self, content: RecordDict) -> RecordDict:
        """Take the packets in `content`, run the stage, and return the reply's content."""
        items = messages.items_of(content, MAX_NODES)
        output = self.run((senders[0], data) for senders, data in items)
        packets = output.packets(dict(zip(self.request.receivers, self.request.held, strict=True)))
        versions = self.device.versions()
        report = StageReport(
            carried=[-1 if packet.version is None else packet.version for packet in packets],
            uncompressed=[packet.uncompressed for packet in packets],
            copies=list(versions),
            versions=list(versions.values()),
            refused=list(self.refusals),
            reasons=list(self.refusals.values()),
            staleness=self.staleness,
            finished=self.device.finished,
            problem=self.problem,
            seconds=self.coding_seconds,
        )
        reply = RecordDict({records.METRICS: MetricRecord(self.metrics)} if self.metrics else {})
        return messages.with_items(report.into(reply), ((p.receivers, p.data) for p in packets))
