"""A node's part in a relayed consensus, in which the server carries the packets."""

from flwr.app import RecordDict

from strategies.consensus import messages
from strategies.consensus.peer.stages import StageRunner
from strategies.registry import MAX_NODES


class RelayedStage(StageRunner):
    """Runs the stage that one message from the relay asks for."""

    def answer(self, content: RecordDict) -> RecordDict:
        """Take the packets in `content`, run the stage, and return the reply's content."""
        items = messages.items_of(content, MAX_NODES)
        output = self.run((senders[0], data) for senders, data in items)
        packets = output.packets(dict(zip(self.request.receivers, self.request.held, strict=True)))
        versions = self.device.versions()
        report = self.report
        report.carried = [-1 if packet.version is None else packet.version for packet in packets]
        report.uncompressed = [packet.uncompressed for packet in packets]
        report.copies = list(versions)
        report.versions = list(versions.values())
        outgoing = ((packet.receivers, packet.data) for packet in packets)
        return messages.with_items(report.into(RecordDict()), outgoing)
