"""Every strategy that the installed Flower ships, in both APIs, under the two lines."""

import inspect
import json

import numpy as np
import pytest
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.client import Client, ClientApp
from flwr.client import mod as older_mods
from flwr.clientapp import mod as mods
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.server import strategy as older
from flwr.serverapp import strategy as newer

from benchmarks.app_grid import CountingGrid, older_server
from tests.link import digits
from thinwire_link import Compressed
from thinwire_link.common.errors import InputError

NODES = 3
CLIPPED = {"noise_multiplier": 0.0, "num_sampled_clients": NODES}
FIXED = {**CLIPPED, "clipping_norm": 0.25}
ADAPTIVE = {**CLIPPED, "initial_clipping_norm": 0.25, "clipped_count_stddev": 0.0}
OPTIONS = {
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "FedAdam": {"eta": 0.03, "tau": 1e-3},
    "FedYogi": {"eta": 0.03},
    "FedAdagrad": {"eta": 0.03, "tau": 1e-3},
    "DifferentialPrivacyClientSideFixedClipping": FIXED,
    "DifferentialPrivacyServerSideFixedClipping": FIXED,
    "DifferentialPrivacyClientSideAdaptiveClipping": ADAPTIVE,
    "DifferentialPrivacyServerSideAdaptiveClipping": ADAPTIVE,
    "DPFedAvgAdaptive": {
        "num_sampled_clients": NODES,
        "noise_multiplier": 0,
        "clip_count_stddev": 0,
    },
    "DPFedAvgFixed": {"num_sampled_clients": NODES, "clip_norm": 0.25, "noise_multiplier": 0.0},
}
OWN_OPTIONS = {
    (newer, "QFedAvg"): {"client_learning_rate": 0.3},
    (newer, "MultiKrum"): {"num_nodes_to_select": 4},
    (older, "QFedAvg"): {"q_param": 0.0, "evaluate_fn": lambda *_: (1.0, {})},
    (older, "Bulyan"): {"num_malicious_clients": 1, "to_keep": 0},
}
NOT_ARRAYS = ("FedXgb", "FedAvgAndroid")
LEFT_OUT = ("Strategy", "FedOpt", "FedXgbNnAvg")
"""Two are abstract, and the last fails alone on the results that Flower's server gives it."""


def shipped():
    for api in (newer, older):
        for name, kind in sorted(vars(api).items()):
            if inspect.isclass(kind) and issubclass(kind, api.Strategy) and name not in LEFT_OUT:
                yield pytest.param(api, name, id=f"{api.__name__.split('.')[1]}-{name}")


@pytest.fixture(autouse=True)
def results_in_order(monkeypatch):
    """The older server hands over results in any order, on which some strategies depend."""

    def fit_clients(client_instructions, timeout, group_id, max_workers):
        return [
            (proxy, proxy.fit(ins, timeout, group_id)) for proxy, ins in client_instructions
        ], []

    monkeypatch.setattr("flwr.server.server.fit_clients", fit_clients)


@pytest.fixture(autouse=True)
def no_forced_collections(monkeypatch):
    """Some strategies collect garbage for each array, which is slow beside TensorFlow."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


def build(api, name):
    kind, options = getattr(api, name), OPTIONS.get(name, {}) | OWN_OPTIONS.get((api, name), {})
    if "strategy" in (accepted := inspect.signature(kind).parameters):
        options["strategy"] = build(api, "FedAvg")
    if "initial_parameters" in accepted:
        options["initial_parameters"] = ndarrays_to_parameters(digits.first())
    return kind(**options)


def run(api, name, codec):
    strategy, own = build(api, name), []
    if "ClientSideFixed" in name:
        own = [(mods if api is newer else older_mods).fixedclipping_mod]
    elif "ClientSideAdaptive" in name:
        own = [(mods if api is newer else older_mods).adaptiveclipping_mod]
    if codec:
        strategy, own = Compressed(strategy, codec), digits.compressing(*own)
    return (digits.run if api is newer else digits.run_older)(
        strategy, own, nodes=7 if "Bulyan" in name or "Krum" in name else NODES, rounds=4
    )


@pytest.mark.parametrize(
    ("api", "name"), [p for p in shipped() if not p.values[1].startswith(NOT_ARRAYS)]
)
def test_it_gives_what_it_gives_alone_and_trains_under_a_budget(api, name):
    alone, plain = run(api, name, None)
    for expected, found in zip(alone, run(api, name, "none")[0], strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)
    model, grid = run(api, name, "budget(ratio=20)")
    gained = digits.loss(digits.first()) - digits.loss(alone)
    assert gained > 0.15
    assert digits.loss(model) < digits.loss(alone) + 0.1 * gained
    assert grid.bytes < plain.bytes / 15


TREE = json.dumps(
    {
        "learner": {
            "gradient_booster": {
                "model": {
                    "gbtree_model_param": {"num_trees": "1", "num_parallel_tree": "1"},
                    "iteration_indptr": [0, 1],
                    "trees": [{"id": 0}],
                    "tree_info": [0],
                }
            }
        }
    }
).encode()


def run_on_bytes(api, name, codec):
    """Return the model of a round whose nodes reply with a boosted tree, or with raw floats."""
    data, own = TREE if "Xgb" in name else bytes(8), digits.compressing() if codec else []
    strategy = getattr(api, name)(fraction_evaluate=0)
    strategy = Compressed(strategy, codec) if codec else strategy
    digits.seed()
    if api is older:

        class Node(Client):
            def fit(self, ins):
                return FitRes(Status(Code.OK, ""), Parameters([data], ""), 1, {})

        server = older_server(CountingGrid(ClientApp(lambda context: Node(), own), 2, {}), strategy)
        server.parameters = Parameters([], "")
        return server.fit_round(1, None)[0]
    app = ClientApp(mods=own)

    @app.train()
    def train(message, context):
        arrays = ArrayRecord([np.frombuffer(data, np.uint8)])
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    app.evaluate()(lambda message, context: Message(Error(0, "no scores"), reply_to=message))
    return strategy.start(CountingGrid(app, 2, {}), ArrayRecord([np.zeros(0, np.uint8)]), 1).arrays


@pytest.mark.parametrize(
    ("api", "name"), [p for p in shipped() if p.values[1].startswith(NOT_ARRAYS)]
)
def test_a_model_of_bytes_passes_uncompressed_and_is_refused_under_a_budget(api, name):
    alone = run_on_bytes(api, name, None)
    assert alone
    assert run_on_bytes(api, name, "none") == alone
    with pytest.raises(InputError, match="must be NumPy arrays"):
        run_on_bytes(api, name, "budget(ratio=20)")
