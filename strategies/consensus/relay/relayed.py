"""The node's end of the relay."""

from flwr.app import MetricRecord, RecordDict

from strategies.consensus import messages
from strategies.consensus.messages import Report
from strategies.consensus.peer.stages import Work
from strategies.registry import MAX_NODES
from thinwire_link.common import records


class Relayed(Work):
    """One message's work."""

    def answer(self, content: RecordDict) -> RecordDict:
        """Take the packets in `content`, do the stage, and return the reply's content."""
        output = self.do(
            (senders[0], data) for senders, data in messages.items_of(content, MAX_NODES)
        )
        parcels = output.parcels(dict(zip(self.orders.listeners, self.orders.held, strict=True)))
        versions = self.device.copies.versions()
        report = Report(
            brings=[-1 if parcel.version is None else parcel.version for parcel in parcels],
            uncompressed=[parcel.uncompressed for parcel in parcels],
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
        return messages.with_items(report.into(reply), ((p.receivers, p.packet) for p in parcels))
