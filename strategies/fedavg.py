"""Federated averaging."""

import logging
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies import records
from strategies.averaging import WeightedMean
from strategies.errors import InputError, PayloadError
from strategies.randomness import generator
from strategies.reports import Outcome, RoundMetrics, Status
from strategies.roster import Roster
from strategies.schedules import Random, Schedule, active_count

MAX_EXAMPLES = 10**9


class FedAvg(Strategy):
    """FedAvg (McMahan et al., 2017): w ← Σ nᵢwᵢ / Σ nᵢ over the nodes that replied well.

    Sampling derives from the seed and the round, and replies are summed in shard order, so the
    result does not depend on node ids or on who answers first. A reply with NaN, a wrong shape or
    a senseless example count is left out, and reported in the round's `RoundMetrics`.
    """

    def __init__(
        self,
        roster: Roster,
        *,
        fraction_train: float = 1.0,
        schedule: Schedule | None = None,
        seed: int = 0,
    ) -> None:
        self.roster = roster
        self.fraction_train = fraction_train
        self.schedule = schedule or Random()
        self.seed = seed
        self._model: records.Weights = {}
        self._sent: dict[int, Message] = {}

    def summary(self) -> None:
        """Log the settings."""
        logging.getLogger("flwr").info("FedAvg, fraction_train=%g", self.fraction_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Address the model to the shards that the schedule picks, in shard order."""
        self.roster.refresh(grid)
        self._model = records.from_record(arrays)
        config = ConfigRecord({**config, records.SERVER_ROUND: server_round})
        self._sent = {
            shard: Message(
                RecordDict({records.ARRAYS: arrays, records.CONFIG: config}),
                self.roster.node_ids[shard],
                MessageType.TRAIN,
            )
            for shard in self._sample(server_round)
        }
        return list(self._sent.values())

    def _sample(self, server_round: int) -> list[int]:
        ready = [shard for shard in range(self.roster.nodes) if self._rest(shard) is Status.IDLE]
        if not ready:
            return []
        count = min(len(ready), active_count(self.fraction_train, self.roster.nodes))
        rng = generator(self.seed, "schedule", server_round)
        chosen = set(self.schedule(server_round, ready, count, rng))
        if unknown := chosen - set(range(self.roster.nodes)):
            raise InputError(f"schedule: round {server_round} names unknown shards {unknown}")
        return [shard for shard in ready if shard in chosen]

    def _rest(self, shard: int) -> Status:
        """Return the status of a shard that does not train."""
        if shard not in self.roster.node_ids:
            return Status.OFFLINE
        return Status.IDLE if self.roster.hellos[shard].examples else Status.EMPTY

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Average the usable replies. Without one, there is no new model."""
        mean = WeightedMean(self._model)
        outcomes = [Outcome(shard, self._rest(shard)) for shard in range(self.roster.nodes)]
        pairs = records.paired(self._sent.values(), replies)
        for shard, (_, reply) in zip(self._sent, pairs, strict=True):
            outcomes[shard] = self._take(shard, reply, mean)
        arrays = records.to_record(mean.result()) if mean.total_weight else None
        return arrays, RoundMetrics({records.NUM_EXAMPLES: mean.total_weight}, outcomes)

    def _take(self, shard: int, reply: Message, mean: WeightedMean) -> Outcome:
        node_id = self.roster.node_ids[shard]
        if reply.has_error():
            return Outcome.of_error(shard, node_id, reply.error)
        metrics = dict(records.part(reply.content, records.METRICS, MetricRecord))
        examples = metrics.get(records.NUM_EXAMPLES)
        try:
            if not isinstance(examples, int) or not 0 < examples <= MAX_EXAMPLES:
                raise PayloadError(f"num-examples is not a whole number from 1 to {MAX_EXAMPLES}")
            arrays = records.part(reply.content, records.ARRAYS, ArrayRecord)
            weights = records.screened(arrays, self._model)
        except PayloadError as error:
            return Outcome(shard, Status.REJECTED, str(error), node_id)
        mean.add(weights, examples)
        evaluation = dict(records.part(reply.content, records.EVALUATION, MetricRecord))
        return Outcome(shard, Status.TRAINED, "", node_id, examples, metrics, evaluation)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send nothing: nodes evaluate the model that they receive for training."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return nothing, as nothing was sent."""
        return None
