"""`Compressed` for a strategy of Flower's older API, `flwr.server.strategy`.

The strategy is given the shape of one of the Message API, and its client proxies that of a grid.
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

from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, describe
from thinwire_link.common.flower_internals import (
    ErrorCode,
    arrayrecord_to_parameters,
    parameters_to_arrayrecord,
)
from thinwire_link.protocol import frames, legacy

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
        self._numbers: dict[str, int] = {}

    def node_of(self, proxy: ClientProxy) -> int:
        number = getattr(proxy, "node_id", None) or _UNLISTED + len(self._numbers)
        self.proxies[node := self._numbers.setdefault(proxy.cid, number)] = proxy
        return node

    def get_node_ids(self) -> list[int]:
        return [self.node_of(proxy) for proxy in list(self.manager.all().values())]

    def instruction(self, message: Message) -> tuple[ClientProxy, Any]:
        content = message.content
        if frames.LINK in content:
            parameters, scalars = legacy.to_fields(content)
        else:
            parameters, scalars = (
                _parameters(records.part(content, records.ARRAYS, ArrayRecord)),
                {},
            )
        kind = FitIns if message.metadata.message_type == MessageType.TRAIN else EvaluateIns
        config: Any = {**content.get(records.CONFIG, {}), **scalars}
        return self.proxies[message.metadata.dst_node_id], kind(parameters, config)

    def reply(self, message: Message, result: Any) -> Message:
        if error := legacy.error_in(result.metrics):
            return Message(error, reply_to=message)
        own = replace(result, metrics=legacy.own_scalars(result.metrics))
        self.results[message.metadata.dst_node_id], content = own, RecordDict()
        if isinstance(result, FitRes) and result.parameters.tensor_type == legacy.TENSOR_TYPE:
            content = legacy.from_fields(result.parameters, result.metrics)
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


class _AsMessages:
    """A strategy of the older API, with the methods of the Message API's."""

    def __init__(self, strategy: Strategy, clients: _Proxies) -> None:
        self.strategy, self._clients = strategy, clients
        self.failures: list[Any] = []
        self.result: Any = None
        """What the strategy's last aggregation returned."""

    def configure_train(self, number: int, arrays: ArrayRecord, *_: Any) -> list[Message]:
        return self._messages(self.strategy.configure_fit, MessageType.TRAIN, number, arrays)

    def configure_evaluate(self, number: int, arrays: ArrayRecord, *_: Any) -> list[Message]:
        configure = self.strategy.configure_evaluate
        return self._messages(configure, MessageType.EVALUATE, number, arrays)

    def _messages(
        self, configure: Any, kind: str, number: int, arrays: ArrayRecord
    ) -> list[Message]:
        given, messages = _parameters(arrays), []
        tensors = list(given.tensors)
        for proxy, ins in configure(number, given, self._clients.manager):
            model = arrays if ins.parameters.tensors == tensors else _record(ins.parameters)
            content = RecordDict({records.ARRAYS: model, records.CONFIG: ConfigRecord(ins.config)})
            messages.append(Message(content, self._clients.node_of(proxy), kind))
        return messages

    def _results(self, replies: Iterable[Message]) -> tuple[list[Any], list[Any]]:
        results, failures = [], list(self.failures)
        for reply in replies:
            if not reply.has_error():
                result = self._clients.results[node := reply.metadata.src_node_id]
                if isinstance(result, FitRes):
                    arrays = records.part(reply.content, records.ARRAYS, ArrayRecord)
                    result = replace(result, parameters=_parameters(arrays))
                results.append((self._clients.proxies[node], result))
            elif reply.error.code not in (*records.UNANSWERED, ErrorCode.UNKNOWN):
                failures.append(FederationError(reply.error.reason))
        return results, failures

    def aggregate_train(self, number: int, replies: Iterable[Message]) -> tuple[Any, None]:
        self.result = self.strategy.aggregate_fit(number, *self._results(replies))
        return None if self.result[0] is None else _record(self.result[0]), None

    def aggregate_evaluate(self, number: int, replies: Iterable[Message]) -> None:
        self.result = self.strategy.aggregate_evaluate(number, *self._results(replies))


class OlderCompressed(Strategy):
    """What `Compressed` returns for a strategy of the older API. It logs each round's bytes."""

    def __init__(self, strategy: Strategy, compress: Callable[[Any], Any]) -> None:
        clients = _Proxies()
        adapter = _AsMessages(strategy, clients)
        own = {"_clients": clients, "_adapter": adapter, "_link": compress(adapter), "_sent": {}}
        vars(self).update(own, strategy=strategy, _asks_a_client=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._link if name in vars(self._link) else self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.strategy, name, value)

    def __repr__(self) -> str:
        return f"Compressed({self.strategy!r})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the strategy's first model. Without one, Flower fetches it from a client."""
        parameters: Parameters | None = self.strategy.initialize_parameters(client_manager)
        vars(self)["_asks_a_client"] = parameters is None
        return parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        """Let the strategy score the shared model."""
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Replace the model in each instruction by what its client lacks."""
        if self._asks_a_client:
            self._link.bytes_up += sum(map(len, parameters.tensors))
            vars(self)["_asks_a_client"] = False
        return self._configure(self._link.configure_train, server_round, parameters, client_manager)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Replace the model in each instruction by what its client lacks."""
        return self._configure(
            self._link.configure_evaluate, server_round, parameters, client_manager
        )

    def _configure(self, call: Any, number: int, parameters: Parameters, manager: Any) -> list[Any]:
        self._clients.manager, self._clients.server_round = manager, number
        self._clients.results.clear()
        self._sent.clear()
        messages = call(number, _record(parameters), ConfigRecord(), self._clients)
        self._sent.update({message.metadata.dst_node_id: message for message in messages})
        return [self._clients.instruction(message) for message in messages]

    def _replies(self, results: list[Any], failures: list[Any]) -> list[Message]:
        """Flower does not say whose a failure is, so one stands for each missing result."""
        self._adapter.failures, sent, replies = failures, dict(self._sent), []
        for proxy, result in results:
            replies.append(self._clients.reply(sent.pop(self._clients.node_of(proxy)), result))
        for message, failure in zip(sent.values(), failures, strict=False):
            reason = failure[1].status.message if isinstance(failure, tuple) else str(failure)
            replies.append(Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message))
        return replies

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        """Decode the results for the strategy, and publish its model."""
        arrays, _ = self._link.aggregate_train(server_round, self._replies(results, failures))
        logging.getLogger("flwr").info(self._link.report())
        return None if arrays is None else _parameters(arrays), self._adapter.result[1]

    def aggregate_evaluate(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        """Pass the results on."""
        self._link.aggregate_evaluate(server_round, self._replies(results, failures))
        return self._adapter.result
