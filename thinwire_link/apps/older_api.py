"""`Compressed` for a strategy of Flower's older API, `flwr.server.strategy`.

Its instructions and results are turned into messages, and its client proxies into a grid.
"""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.common import EvaluateIns, FitIns, FitRes, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from thinwire_link.apps.wrapper import Wrapper
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, describe
from thinwire_link.common.flower_internals import (
    ErrorCode,
    arrayrecord_to_parameters,
    parameters_to_arrayrecord,
)
from thinwire_link.protocol import frames, older_messages

_UNLISTED = 10
"""Clients without a node id are numbered from here."""


def _record(parameters: Parameters) -> ArrayRecord:
    return parameters_to_arrayrecord(parameters, True) if parameters.tensors else ArrayRecord()


def _parameters(record: ArrayRecord) -> Parameters:
    return arrayrecord_to_parameters(record, True)


class _Proxies:
    """The older API's clients as a grid. It keeps each one's last result, for the strategy."""

    def __init__(self) -> None:
        self.manager: ClientManager
        self.server_round = 0
        self.proxies: dict[int, ClientProxy] = {}
        self.results: dict[int, Any] = {}
        self.sent: list[Message] = []
        self.fetches_first_model = False
        self._numbers: dict[str, int] = {}

    def node_of(self, proxy: ClientProxy) -> int:
        number = getattr(proxy, "node_id", None) or _UNLISTED + len(self._numbers)
        node = self._numbers.setdefault(proxy.cid, number)
        self.proxies[node] = proxy
        return node

    def get_node_ids(self) -> list[int]:
        return [self.node_of(proxy) for proxy in list(self.manager.all().values())]

    def instruction(self, message: Message) -> tuple[ClientProxy, Any]:
        content = message.content
        parameters = _parameters(records.part(content, records.ARRAYS, ArrayRecord))
        scalars: dict[str, Any] = {}
        if frames.LINK in content:
            parameters, scalars = older_messages.to_fields(content)
        kind = FitIns if message.metadata.message_type == MessageType.TRAIN else EvaluateIns
        config: Any = {**content.get(records.CONFIG, {}), **scalars}
        return self.proxies[message.metadata.dst_node_id], kind(parameters, config)

    def reply(self, message: Message, result: Any) -> Message:
        if error := older_messages.error_in(result.metrics):
            return Message(error, reply_to=message)
        own = replace(result, metrics=older_messages.own_scalars(result.metrics))
        self.results[message.metadata.dst_node_id] = own
        content = RecordDict()
        if (
            isinstance(result, FitRes)
            and result.parameters.tensor_type == older_messages.TENSOR_TYPE
        ):
            content = older_messages.from_fields(result.parameters, result.metrics)
            content.config_records[frames.LINK].pop(frames.REPLY_KEY, None)
        elif isinstance(result, FitRes):
            content[records.ARRAYS] = _record(result.parameters)
        return Message(content, reply_to=message)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        def ask(message: Message) -> Message:
            proxy, ins = self.instruction(message)
            call: Any = proxy.fit if isinstance(ins, FitIns) else proxy.evaluate
            try:
                return self.reply(message, call(ins, timeout, self.server_round))
            except Exception as error:
                return records.failure(describe(error), message)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(ask, messages))

    def messages(self, configure: Callable, kind: str, arrays: ArrayRecord) -> list[Message]:
        """Return the instructions of a strategy's `configure` method as messages."""
        given = _parameters(arrays)
        tensors = list(given.tensors)
        messages = []
        for proxy, ins in configure(self.server_round, given, self.manager):
            model = arrays if ins.parameters.tensors == tensors else _record(ins.parameters)
            content = RecordDict({records.ARRAYS: model, records.CONFIG: ConfigRecord(ins.config)})
            messages.append(Message(content, self.node_of(proxy), kind))
        return messages

    def begin(self, manager: ClientManager, server_round: int) -> Any:
        self.manager = manager
        self.server_round = server_round
        self.results.clear()
        return self

    def instructions(self, messages: list[Message]) -> list[tuple[ClientProxy, Any]]:
        self.sent = messages
        return [self.instruction(message) for message in messages]

    def replies(self, results: list[Any], failures: list[Any]) -> list[Message]:
        """Flower does not say whose a failure is, so one stands for each missing result."""
        sent = {message.metadata.dst_node_id: message for message in self.sent}
        replies = [self.reply(sent.pop(self.node_of(proxy)), result) for proxy, result in results]
        for message, failure in zip(sent.values(), failures, strict=False):
            reason = failure[1].status.message if isinstance(failure, tuple) else str(failure)
            replies.append(Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message))
        return replies

    def as_results(self, replies: list[Message], failures: list[Any]) -> tuple[list, list]:
        """Return unpacked replies as the results and the failures that a strategy takes."""
        results = []
        failures = list(failures)
        for reply in replies:
            node = reply.metadata.src_node_id
            if not reply.has_error():
                result = self.results[node]
                if isinstance(result, FitRes):
                    arrays = records.part(reply.content, records.ARRAYS, ArrayRecord)
                    result = replace(result, parameters=_parameters(arrays))
                results.append((self.proxies[node], result))
            elif reply.error.code not in (*records.UNANSWERED, ErrorCode.UNKNOWN):
                failures.append(FederationError(reply.error.reason))
        return results, failures


class OlderCompressed(Wrapper, Strategy):
    """What `Compressed` returns for a strategy of the older API. It logs each round's bytes."""

    _clients: _Proxies

    def __init__(self, strategy: Strategy, *args: Any, **options: Any) -> None:
        super().__init__(strategy, *args, **options)
        vars(self)["_clients"] = _Proxies()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the strategy's first model. Without one, Flower fetches it from a client."""
        parameters: Parameters | None = self.strategy.initialize_parameters(client_manager)
        self._clients.fetches_first_model = parameters is None
        return parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        """Let the strategy score the shared model."""
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Replace the model in each instruction by what its client lacks."""
        clients = self._clients.begin(client_manager, server_round)
        if clients.fetches_first_model:
            self._link.server.bytes_up += sum(map(len, parameters.tensors))
            clients.fetches_first_model = False
        model = self._link.model_for_strategy(_record(parameters), server_round, clients)
        messages = clients.messages(self.strategy.configure_fit, MessageType.TRAIN, model)
        return self._clients.instructions(self._link.pack(messages, model))

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        """Decode the results for the strategy, and publish its model."""
        replies = self._link.unpack(server_round, self._clients.replies(results, failures))
        unpacked = self._clients.as_results(replies, failures)
        parameters, metrics = self.strategy.aggregate_fit(server_round, *unpacked)
        del replies, unpacked  # Coding needs their memory.
        arrays = self._link.publish(None if parameters is None else _record(parameters))
        logging.getLogger("flwr").info(self._link.report())
        return None if arrays is None else _parameters(arrays), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Replace the model in each instruction by what its client lacks."""
        clients = self._clients.begin(client_manager, server_round)
        model = _record(parameters)
        messages = clients.messages(self.strategy.configure_evaluate, MessageType.EVALUATE, model)
        packed = self._link.pack_evaluation(messages, model, server_round, clients)
        return self._clients.instructions(packed)

    def aggregate_evaluate(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        """Pass the results on."""
        replies = self._link.unpack_evaluation(self._clients.replies(results, failures))
        return self.strategy.aggregate_evaluate(
            server_round, *self._clients.as_results(replies, failures)
        )
