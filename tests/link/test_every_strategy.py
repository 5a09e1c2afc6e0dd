"""Every strategy that the installed Flower ships, in both APIs, under the two lines."""

import inspect

import numpy as np
import pytest
from flwr.client import mod as older_mods
from flwr.clientapp import mod as mods
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as older
from flwr.serverapp import strategy as newer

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
    "FedAdagrad": {"eta": 0.1, "tau": 1e-3},
    "DifferentialPrivacyClientSideFixedClipping": FIXED,
    "DifferentialPrivacyServerSideFixedClipping": FIXED,
    "DifferentialPrivacyClientSideAdaptiveClipping": ADAPTIVE,
    "DifferentialPrivacyServerSideAdaptiveClipping": ADAPTIVE,
    "DPFedAvgFixed": {"num_sampled_clients": NODES, "clip_norm": 0.25, "noise_multiplier": 0.0},
}
OWN_OPTIONS = {
    (newer, "QFedAvg"): {"client_learning_rate": 0.3},
    (newer, "MultiKrum"): {"num_nodes_to_select": 4},
    (older, "QFedAvg"): {"q_param": 0.0, "evaluate_fn": lambda *_: (1.0, {})},
    (older, "Bulyan"): {"num_malicious_clients": 1, "to_keep": 0},
}
NOT_ARRAYS = ("FedXgb", "FedAvgAndroid")
ABSTRACT = ("Strategy", "FedOpt", "DPFedAvgAdaptive")
"""The last is deprecated, and needs Flower's wrapper for clients, whose result is not seeded."""


def shipped():
    for api in (newer, older):
        for name, kind in sorted(vars(api).items()):
            if inspect.isclass(kind) and issubclass(kind, api.Strategy) and name not in ABSTRACT:
                yield pytest.param(api, name, id=f"{api.__name__.split('.')[1]}-{name}")


@pytest.fixture(autouse=True)
def results_in_order(monkeypatch):
    """The older server hands over results in any order, on which some strategies depend."""

    def fit_clients(client_instructions, timeout, group_id, max_workers):
        return [(proxy, proxy.fit(ins, timeout, group_id)) for proxy, ins in client_instructions], []

    monkeypatch.setattr("flwr.server.server.fit_clients", fit_clients)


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
    return (digits.run if api is newer else digits.run_older)(strategy, own, nodes=7 if "Bulyan" in name or "Krum" in name else NODES, rounds=6)


@pytest.mark.parametrize(("api", "name"), [p for p in shipped() if not p.values[1].startswith(NOT_ARRAYS)])
def test_it_gives_what_it_gives_alone_and_trains_under_a_budget(api, name):
    alone, plain = run(api, name, None)
    for expected, found in zip(alone, run(api, name, "none")[0], strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)
    model, grid = run(api, name, "budget(ratio=20)")
    gained = digits.loss(digits.first()) - digits.loss(alone)
    print("RES", api.__name__, name, gained, digits.loss(model) - digits.loss(alone), digits.accuracy(alone), digits.accuracy(model))
    assert gained > 0.2
    assert digits.loss(model) < digits.loss(alone) + 0.1 * gained
    assert grid.bytes < plain.bytes / 15
