"""What users' own Flower apps do, and the two lines must survive or name."""

import logging

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server import strategy as older
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg, Result

from benchmarks.app_grid import CountingGrid
from tests.link import digits
from thinwire_link import Compressed, CompressionMod
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError, PayloadError

RNG = np.random.default_rng(0)
GOAL = (RNG.normal(size=(60, 3)) @ RNG.normal(size=(3, 40))).astype("f4")
NOISE = RNG.normal(size=GOAL.shape).astype("f4")
BUDGET = "budget(ratio=30)"


def federate(first, step, strategy=None, rounds=12, mods=None, extra=None, **options):
    strategy = strategy or Compressed(FedAvg(fraction_evaluate=0), BUDGET)
    app = ClientApp(mods=[CompressionMod()] if mods is None else mods)

    @app.train()
    def train(message, context):
        try:
            model = step(records.from_record(message.content["arrays"]))
        except KeyError as error:  # As Flower's runtime answers.
            return Message(Error(2, repr(error)), reply_to=message)
        metrics = MetricRecord({"num-examples": 1 + context.node_id})
        content = {"arrays": records.to_record(model), "metrics": metrics, **(extra or {})}
        return Message(RecordDict(content), reply_to=message)

    grid = CountingGrid(app, 3, {})
    result = strategy.start(grid, records.to_record(first), num_rounds=rounds, **options)
    return records.from_record(result.arrays), grid


def learn(model):
    return model | {"kernel": 0.6 * model["kernel"] + 0.4 * GOAL}


def distance(kernel, goal=GOAL):
    return np.linalg.norm(kernel - goal) / np.linalg.norm(GOAL)


class Adding(FedAvg):
    """Takes the replies for changes, or with a `rate` below 0 for gradients."""

    rate = 1.0

    def configure_train(self, server_round, arrays, config, grid):
        self.model = records.from_record(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        model = {n: self.model[n] + self.rate * a for n, a in records.from_record(mean).items()}
        return records.to_record(model), metrics


def test_replies_can_be_read_twice():
    class Counting(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.seen = len(replies), sum(reply.has_error() for reply in replies)
            return super().aggregate_train(server_round, replies)

    strategy = Compressed(Counting(fraction_evaluate=0), BUDGET)
    assert distance(federate({"kernel": 0 * GOAL}, learn, strategy)[0]["kernel"]) < 0.05
    assert strategy.seen == (3, 0)


def test_no_update_that_the_server_sums_is_over_the_clipping_norm():
    norms = []

    class Watching(Adding):
        def aggregate_train(self, server_round, replies):
            kernels = [reply.content["arrays"]["kernel"].numpy() for reply in replies]
            norms.extend(np.linalg.norm(kernel - self.model["kernel"]) for kernel in kernels)
            return FedAvg.aggregate_train(self, server_round, replies)

    private = DifferentialPrivacyClientSideFixedClipping(Watching(fraction_evaluate=0), 0, 2.0, 3)
    mods = [CompressionMod(), fixedclipping_mod]
    federate({"kernel": 0 * GOAL}, learn, Compressed(private, "budget(ratio=100)"), mods=mods)
    assert 1.9 < max(norms) <= 2.0


def test_a_strategys_own_start_attributes_and_timeout_are_honoured(monkeypatch):
    class Patient(FedAvg):
        patience = 1

        def start(self, grid, initial_arrays, num_rounds, timeout=60, more=0):
            return super().start(grid, initial_arrays, num_rounds + self.patience + more, timeout)

    timeouts, send = [], CountingGrid.send_and_receive

    def watched(grid, messages, *, timeout=None):
        timeouts.append(timeout)
        return send(grid, messages)

    monkeypatch.setattr(CountingGrid, "send_and_receive", watched)
    strategy = Compressed(inner := Patient(fraction_evaluate=0), BUDGET)
    strategy.patience = 2
    _, grid = federate({"kernel": 0 * GOAL}, learn, strategy, rounds=1, timeout=7, more=3)
    assert (inner.patience, strategy._link.server.shared.version, set(timeouts)) == (2, 6, {7})
    assert grid.bytes == strategy.bytes_up + strategy.bytes_down < GOAL.nbytes * 2
    assert "configure_train" not in vars(inner)


def test_a_loop_that_changes_the_model_between_rounds_stays_compressed():
    class Decaying(FedAvg):
        def start(self, grid, initial_arrays, num_rounds):
            arrays = initial_arrays
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, arrays, ConfigRecord(), grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
                arrays["kernel"] = Array(0.9 * arrays["kernel"].numpy())
            return Result(arrays=arrays)

    alone, plain = federate({"kernel": 0 * GOAL}, learn, Decaying(), mods=[])
    model, grid = federate({"kernel": 0 * GOAL}, learn, Compressed(Decaying(), BUDGET))
    assert distance(model["kernel"], alone["kernel"]) < 0.05
    assert grid.bytes < plain.bytes / 15


def test_tied_weights_stay_equal_and_cost_what_one_does():
    def step(model):
        return dict.fromkeys(model, learn(model)["kernel"])

    def run(*names):
        strategy = Compressed(FedAvg(fraction_evaluate=0), "budget(bytes=200)")
        return federate(dict.fromkeys(names, NOISE * 0), step, strategy, rounds=3)

    (single, one), (tied, two) = run("kernel"), run("kernel", "output")
    assert np.array_equal(tied["kernel"], tied["output"])
    assert distance(tied["kernel"]) < 1.1 * distance(single["kernel"])
    assert two.bytes < 1.1 * one.bytes


def test_layers_that_only_start_alike_go_their_own_ways():
    def step(model):
        return learn(model) | {"other": 0.6 * model["other"] - 0.4 * GOAL}

    model, _ = federate({"kernel": 0 * GOAL, "other": 0 * GOAL}, step)
    assert max(distance(model["kernel"]), distance(-model["other"])) < 0.05


@pytest.mark.parametrize("codec", ["budget(bytes=300)", "qsgd(levels=7)", "none"])
def test_what_does_not_change_is_not_judged_and_arrives_whole(codec):
    constants = {
        "mask": np.triu(np.full((40, 40), -np.inf, "f4"), 1) + NOISE[:40],
        "positions": np.arange(512),
        "frozen": NOISE[:25] / 3,
    }
    strategy = Compressed(FedAvg(fraction_evaluate=0), codec)
    model, _ = federate({"kernel": 0 * GOAL, **constants}, learn, strategy)
    assert distance(model["kernel"]) < 0.05
    for name, array in constants.items():
        np.testing.assert_allclose(model[name], array, rtol=1e-5 if codec == "none" else 0)


def test_a_reply_in_another_dtype_is_cast():
    model, _ = federate({"kernel": 0 * GOAL}, lambda m: {"kernel": learn(m)["kernel"].astype("f8")})
    assert (model["kernel"].dtype, distance(model["kernel"]) < 0.05) == (np.float32, True)


def test_a_run_without_a_usable_update_fails_and_names_the_cause():
    with pytest.raises(FederationError, match=r"round 1; node \d+: array kernel holds NaN"):
        federate({"kernel": 0 * GOAL}, lambda model: {"kernel": model["kernel"] + np.nan})
    with pytest.raises(FederationError, match=r"KeyError.*Is CompressionMod\(\) the first"):
        federate({"kernel": 0 * GOAL}, learn, mods=[])


def test_a_forgotten_mod_is_named_in_the_older_api_too():
    with pytest.raises(FederationError, match=r"Is CompressionMod\(\) the first"):
        digits.run_older(Compressed(older.FedAvg(), BUDGET), [], nodes=2)


def test_a_strategy_that_returns_another_model_is_named():
    class Growing(FedAvg):
        def aggregate_train(self, server_round, replies):
            return ArrayRecord([GOAL, GOAL]), None

    with pytest.raises(PayloadError, match="the strategy's model of round 1: its 2 arrays"):
        federate({"kernel": 0 * GOAL}, learn, Compressed(Growing(), BUDGET))


@pytest.mark.parametrize(("replies", "rate"), [("changes", 1.0), ("gradients", -0.3)])
@pytest.mark.parametrize("first", [NOISE, 0 * NOISE], ids=["random", "zeros"])
def test_replies_that_are_no_models_are_stopped_until_the_setting_says_so(replies, rate, first):
    def run(**setting):
        strategy = Compressed(Adding(fraction_evaluate=0), BUDGET, first_model="exact", **setting)
        strategy.rate = rate
        step = lambda model: {"kernel": 0.3 / rate * (first + GOAL - model["kernel"])}  # noqa: E731
        return federate({"kernel": first}, step, strategy, rounds=20)[0]

    with pytest.raises(InputError, match='replies="changes"'):
        run()
    assert distance(run(replies=replies)["kernel"] - first) < 0.05


def test_models_that_forget_their_start_are_still_models():
    strategy = Compressed(FedAvg(fraction_evaluate=0), "budget(ratio=5)")
    model, _ = federate({"kernel": NOISE}, lambda model: {"kernel": GOAL / 20}, strategy)
    assert distance(model["kernel"], GOAL / 20) < 0.01


def test_a_second_record_is_counted_and_named(caplog):
    class Ignoring(FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                assert np.array_equal(reply.content.pop("variates")["0"].numpy(), NOISE)
            return super().aggregate_train(server_round, replies)

    strategy, extra = Compressed(Ignoring(fraction_evaluate=0), BUDGET), ArrayRecord([NOISE])
    with caplog.at_level(logging.INFO, "flwr"):
        _, grid = federate({"kernel": 0 * GOAL}, learn, strategy, 2, extra={"variates": extra})
    assert grid.bytes == strategy.bytes_up + strategy.bytes_down
    assert caplog.text.count("'variates' is not the shared model") == 1
    assert f"of which {6 * len(extra['0'].data)} in plain arrays: 2.8 times fewer" in caplog.text


def test_the_older_api_counts_the_model_that_it_fetches_and_keeps_the_apps_own_fields():
    seen = []
    inner = older.FedAvg(
        on_fit_config_fn=lambda number: {"round": number},
        fit_metrics_aggregation_fn=lambda pairs: seen.extend(metrics for _, metrics in pairs) or {},
    )
    strategy = Compressed(inner, BUDGET)
    _, grid = digits.run_older(strategy, [CompressionMod()], nodes=2, rounds=2)
    assert isinstance(strategy, older.Strategy)
    assert grid.bytes == strategy.bytes_up + strategy.bytes_down
    assert seen == [{"own": 1}] * 4
    assert grid.history.losses_distributed == [(1, 4.0), (2, 4.0)]


def test_a_client_of_the_older_api_that_loses_its_state_is_repaired_within_the_round():
    def forgetful(message, context, call_next):
        if context.node_id == 10 and message.metadata.group_id == "2":
            if (kind := message.metadata.message_type) not in lost:
                context.state = RecordDict()
            lost.add(kind)
        return call_next(message, context)

    lost, counts = set(), []
    inner = older.FedAvg(fit_metrics_aggregation_fn=lambda pairs: counts.append(len(pairs)) or {})
    mods = [forgetful, CompressionMod()]
    _, grid = digits.run_older(Compressed(inner, BUDGET), mods, nodes=2, rounds=3)
    assert (lost, counts) == ({"train", "evaluate"}, [2, 2, 2])
    assert grid.history.losses_distributed[1] == (2, 4.0)


@pytest.mark.parametrize(
    "first",
    [
        Parameters([b'{"trees": []}'], ""),
        Parameters([], ""),
        ndarrays_to_parameters([np.arange(3)]),
    ],
)
def test_a_model_that_is_no_floats_is_refused_at_once(first):
    with pytest.raises(InputError, match="must be NumPy arrays"):
        digits.run_older(Compressed(older.FedAvg(initial_parameters=first), BUDGET), [], nodes=2)
