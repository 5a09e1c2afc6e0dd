"""The public classes with an ordinary Flower ClientApp, and the table that names them."""

import re

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fl_app.config import load_config
from strategies import STRATEGIES, Consensus, Local, ParameterServer, QuantizedFedAvg, add_consensus
from strategies.asynchronous.compensation import CompensationMod
from tests.support import ROOT, LocalGrid
from thinwire_link import CompressionMod
from thinwire_link.common.errors import FederationError, InputError
from thinwire_link.protocol import frames

GOALS = np.random.default_rng(0).normal(size=(4, 30, 20)).astype(np.float32)
INITIAL = ArrayRecord([np.ones_like(GOALS[0])])
CONFIG = ConfigRecord({"lr": 0.1})
CODECS = {"uplink": "uniform(bits=4)", "downlink": "uniform(bits=4)"}


def client_app(*mods):
    """Each node descends towards a goal of its own. `app.trained` has each one's last model."""
    app = ClientApp(mods=list(mods))
    app.trained = {}

    @app.train()
    def train(message, context):
        shard, rate = context.node_config["partition-id"], message.content["config"]["lr"]
        w, *others = message.content["arrays"].to_numpy_ndarrays()
        app.trained[shard] = w = w + np.float32(rate) * (GOALS[shard] - w)
        arrays = ArrayRecord([w, *(other / 3 for other in others)])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 50})})
        return Message(content, reply_to=message)

    return app


def error(weights):
    return np.abs(weights - GOALS.mean(axis=0)).mean()


@pytest.mark.parametrize(
    ("kind", "options", "rounds"),
    [
        (QuantizedFedAvg, {}, 30),
        (ParameterServer, {"step": 1.5}, 20),
        (ParameterServer, {"asynchronous": True}, 120),
        (ParameterServer, {"asynchronous": True, "buffer_size": 2, "delay_compensation": 0.1}, 60),
    ],
    ids=["fedavg", "synchronous", "asynchronous", "compensated"],
)
def test_it_trains_an_app_that_has_only_the_mod_and_a_train_function(kind, options, rounds):
    mods = [CompressionMod(), *[CompensationMod()] * ("delay_compensation" in options)]
    grid, strategy = LocalGrid(client_app(*mods), 4), kind(**CODECS, **options)
    result = strategy.start(grid, INITIAL, rounds, train_config=CONFIG)
    assert error(result.arrays["0"].numpy()) < 0.1 < 1 < error(INITIAL["0"].numpy())
    assert strategy.bytes_down == sum(len(frames.frame_of(m.content)) for _, m, _ in grid.log)
    assert 0 < strategy.bytes_up < 120 * GOALS[0].nbytes / 6


def test_nodes_are_numbered_by_id_and_a_late_one_gets_the_next_number():
    grid = LocalGrid(client_app(CompressionMod()), 4, absent=[2])
    strategy = QuantizedFedAvg(uplink="budget(ratio=10)", active_nodes=2, schedule="round-robin")
    strategy.start(grid, INITIAL, 1, train_config=CONFIG)
    assert sorted(grid.app.trained) == [1, 3]
    grid.join(2)
    strategy.registry.refresh(grid)
    assert strategy.registry.node_ids == dict(enumerate(sorted(grid.get_node_ids())))


def test_the_first_round_waits_for_min_nodes(monkeypatch):
    grid, waiting = LocalGrid(client_app(), 4, absent=[1, 2, 3]), [1, 2, 3]
    monkeypatch.setattr("time.sleep", lambda _: grid.join(waiting.pop()))
    ParameterServer(min_nodes=3).start(grid, INITIAL, 1, train_config=CONFIG)
    assert sorted(grid.app.trained) == [0, 2, 3]


@pytest.mark.parametrize("options", [{}, {"asynchronous": True}])
def test_batch_norm_statistics_bypass_the_codec_and_the_step(options):
    vector = np.linspace(1, 2, 5, dtype=np.float32)
    initial = ArrayRecord([GOALS[0], *[vector] * 4])
    strategy = ParameterServer(uplink="sign", downlink="sign", step=4, **options)
    result = strategy.start(
        LocalGrid(client_app(CompressionMod()), 4), initial, 1, train_config=CONFIG
    )
    np.testing.assert_allclose(result.arrays["4"].numpy(), vector / 3, rtol=1e-6)


def test_a_run_without_one_usable_update_raises():
    grid = LocalGrid(client_app(CompressionMod()), 2)
    with pytest.raises(FederationError, match=r"no usable update in any round; node 0: .*NaN"):
        QuantizedFedAvg().start(grid, INITIAL, 2, train_config=ConfigRecord({"lr": np.nan}))


def test_delay_compensation_without_its_mod_is_not_passed_over():
    strategy = ParameterServer(asynchronous=True, delay_compensation=0.3)
    with pytest.raises(FederationError, match="delay compensation needs CompensationMod"):
        strategy.start(LocalGrid(client_app(CompressionMod()), 2), INITIAL, 2, train_config=CONFIG)


@pytest.mark.parametrize("options", [{"step": 0}, {"fraction_train": 50}, {"buffer_size": 0}])
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}: "):
        ParameterServer(asynchronous=True, **options)


def test_consensus_brings_ordinary_apps_together_and_local_training_does_not():
    errors = []
    for strategy in (Consensus(topology="complete"), Local()):
        add_consensus(app := client_app(), INITIAL, uplink="float16")
        strategy.start(LocalGrid(app, 4), ArrayRecord(), 30, train_config=CONFIG)
        errors.append([error(app.trained[shard]) for shard in range(4)])
    assert max(errors[0]) < 0.15 < 0.5 < min(errors[1])


def test_a_new_strategy_is_a_class_and_a_row(monkeypatch):
    class Mine(ParameterServer):
        node_targets = False

    monkeypatch.setitem(STRATEGIES, "mine", Mine)
    config = load_config({"strategy": "mine", "server-step": 0.5, "target-loss": 1})
    assert (config.strategy_class, config.uses_codecs, config.nodes_stop) == (Mine, True, False)


def test_nothing_compares_a_strategy_with_a_name():
    names = "|".join(STRATEGIES)
    comparison = re.compile(rf"""(==|!=|\bin)\s*[(\[{{]?\s*["']({names})["']""")
    packages = ("thinwire", "simulations", "fl_app", "clients", "strategies")
    found = {
        path.relative_to(ROOT).as_posix()
        for package in packages
        for path in (ROOT / package).rglob("*.py")
        for line in path.read_text().splitlines()
        if "strategy" in line and comparison.search(line)
    }
    assert comparison.search('config.strategy not in ("local", "fedavg")')
    assert not found
