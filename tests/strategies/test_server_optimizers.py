"""Server momentum, Adam and Yogi: their steps by hand, and their place in the strategies."""

import numpy as np
import pytest

from strategies import ParameterServer, QuantizedFedAvg
from strategies.server_optimizers import OptimizerState, parse
from tests.federations import Asynchronous, Federation, link_of
from thinwire_link import ModelLayout
from thinwire_link.common.errors import InputError

OPTIMIZERS = ["momentum", "adam", "yogi"]


def path(optimizer, updates, share=1):
    state, w, seen = OptimizerState(parse(optimizer)), np.zeros(np.shape(updates[0])), []
    for update in updates:
        seen.append(w := w + state.step({"w": w}, {"w": np.array(update, float)}, share)["w"])
    return np.array(seen)


def test_momentum_by_hand():
    # m is 4, 2 + 2, and 2 − 6.
    assert path("momentum(beta=0.5, lr=2)", [4, 2, -6]).tolist() == [8, 16, 8]


@pytest.mark.parametrize(("name", "second_moments"), [("adam", [7, 5.5]), ("yogi", [7.25, 7])])
def test_the_papers_adam_and_yogi_by_hand(name, second_moments):
    # v starts at τ² = 1. Adam: ¾ + 25/4, then 21/4 + ¼. Yogi: 1 + 25/4, then that − ¼.
    steps = 3 * np.array([2.5, 1.75]) / (np.sqrt(second_moments) + 1)
    found = path(f"{name}(lr=3, tau=1, beta=0.5, beta2=0.75)", [5, 1])
    np.testing.assert_allclose(found, steps.cumsum())


@pytest.mark.parametrize("name", ["adam", "yogi"])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_by_default_the_step_follows_the_size_of_the_updates(name, scale):
    # √v is 0.1 and 0.7, so s = 0.5, and the steps are 2sΔ/(√v + s).
    found = path(name, scale * np.array([[0, 0, 0], [1, 7, 0]]))
    np.testing.assert_allclose(found / scale, [[0, 0, 0], [1 / 0.6, 7 / 1.2, 0]])


def test_a_weight_without_an_update_loses_its_momentum():
    assert path("momentum(beta=0.5)", [[4, 4], [0, 2], [1, 1]]).tolist() == [
        [4, 4],
        [4, 8],
        [5, 11],
    ]


def test_a_weight_that_the_downlink_left_behind_loses_its_momentum():
    state = OptimizerState(parse("momentum(beta=0.5)"))
    state.step({"w": np.zeros(2)}, {"w": np.full(2, 4.0)})
    shared = np.array([0.0, 4.0])
    assert state.step({"w": shared}, {"w": np.ones(2)})["w"].tolist() == [1, 3]


def test_an_asynchronous_step_takes_its_update_at_once_and_a_share_of_the_momentum():
    # The first round's Δ is 8, and each half of the second adds ½ · ½ · 8.
    assert path("momentum(beta=0.5)", [2, 6, 1, 1, 1], share=0.5).tolist() == [2, 8, 11, 14, 16.5]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_largest_updates_leave_the_model_finite(name):
    state, largest = OptimizerState(parse(name)), np.finfo(float).max
    for sign in (1, 1, -1):
        model, layout = {"w": np.full(2, -sign * largest)}, ModelLayout()
        change = layout.change({"w": np.full(2, sign * largest)}, model)
        model = layout.applied(model, state.step(model, change))
        assert np.isfinite(model["w"]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adm", "did you mean 'adam'"),
        ("momentum(beta=1)", "beta: should be less than 1"),
        ("yogi(tau=0)", "tau: should be greater than 0"),
        ("adam(eps=1)", "adam takes beta, lr, tau, beta2"),
        ("builtins:object", "is no server optimizer"),
    ],
)
def test_a_bad_optimizer_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        QuantizedFedAvg(server_optimizer=text)


INITIAL = {"w": np.zeros(1), "variance": np.ones(1), "count": np.array(0), "base": np.full(1, 0.1)}
LINK = link_of(exact=frozenset({"variance", "base"}), frozen=frozenset({"base"}))


def train(shard, number, w):
    return w | {
        "w": w["w"] + [1, 2, 9][shard],
        "variance": w["variance"] / 4,
        "count": w["count"] + 1,
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": QuantizedFedAvg}, 4 + 6),
        ({"kind": QuantizedFedAvg, "aggregation": "median"}, 2 + 3),
        ({"kind": ParameterServer}, 4 + 6),
    ],
)
def test_it_takes_the_aggregate_and_only_of_trained_weights(options, expected):
    federation = Federation(
        INITIAL, train, 3, LINK, server_optimizer="momentum(beta=0.5)", **options
    )
    federation.round(), federation.round()
    found = {name: array.item() for name, array in federation.weights.items()}
    assert found == {"w": expected, "variance": 1 / 16, "count": 2, "base": 0.1}


def test_the_server_step_multiplies_the_optimizers_step():
    options = {"server_optimizer": "momentum(beta=0.5)", "step": 0.5}
    federation = Federation(INITIAL, train, 3, LINK, kind=ParameterServer, **options)
    federation.round(), federation.round()
    assert federation.weights["w"] == (4 + 6) / 2


def test_an_asynchronous_server_uses_it_for_trained_weights_only():
    def after_two_rounds(optimizer):
        federation = Asynchronous(INITIAL, train, [1, 1, 1], LINK, server_optimizer=optimizer)
        return [federation.round() and federation.weights for _ in range(6)][2::3]

    (first, plain), (_, found) = after_two_rounds("none"), after_two_rounds("momentum(beta=0.5)")
    np.testing.assert_allclose(found.pop("w"), plain.pop("w") + first["w"] / 2)
    assert found == plain


@pytest.mark.parametrize("kind", [QuantizedFedAvg, ParameterServer])
def test_statistics_that_no_link_names_are_found_and_bypass_it(kind):
    initial = {name: np.ones(2) for name in ("scale", "offset", "mean", "variance")}
    federation = Federation(initial, lambda n, r, w: {k: a / 4 for k, a in w.items()}, 2, link_of())
    federation.strategy = kind(server_optimizer="momentum")
    federation.round(), federation.round()
    assert federation.weights["scale"][0] < 0 < federation.weights["variance"][0] == 1 / 16


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_hand_over_is_exact(name, asynchronous):
    options = {"server_optimizer": name, "hand_over": True, "finishes": lambda *at: at == (1, 3)}
    federation = (
        Asynchronous(INITIAL, train, [1, 1, 1], LINK, **options)
        if asynchronous
        else Federation(INITIAL, train, 3, LINK, kind=ParameterServer, **options)
    )
    while not federation.strategy.finished:
        federation.round()
    assert federation.weights == train(1, 3, federation.received[3, 1])


def softmax_accuracy(optimizer, codec):
    """Train a softmax model for 15 rounds, on 3 nodes that each hold mostly their own classes."""
    rng = np.random.default_rng(10)
    labels = np.arange(1800) % 9
    samples = rng.normal(size=(9, 100))[labels] + 3 * rng.normal(size=(1800, 100))
    samples *= np.geomspace(0.1, 1, 100)
    owners = np.where(rng.random(900) < 0.8, labels[:900] // 3, rng.integers(3, size=900))

    def descend(shard, number, model):
        x, y, w = samples[:900][owners == shard], labels[:900][owners == shard], model["w"]
        for _ in range(2):
            scores = np.exp(x @ w)
            w = w - 0.03 * x.T @ (scores / scores.sum(1, keepdims=True) - np.eye(9)[y]) / len(y)
        return {"w": w.astype(np.float32)}

    initial = {"w": rng.normal(0, 0.1, (100, 9)).astype(np.float32)}
    federation = Federation(initial, descend, 3, link_of(codec, codec), server_optimizer=optimizer)
    for _ in range(15):
        federation.round()
    return 100 * np.mean((samples[900:] @ federation.weights["w"]).argmax(1) == labels[900:])


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_it_learns_faster_than_fedavg_and_keeps_that_under_a_budget(name):
    uncompressed = softmax_accuracy(name, "none")
    assert uncompressed > softmax_accuracy("none", "none") + 3
    assert softmax_accuracy(name, "budget(ratio=10)") > uncompressed - 1.5


@pytest.mark.parametrize("codec", ["topk(fraction=0.05)", "qsgd", "sign"])
def test_adam_keeps_up_with_fedavg_under_other_codecs(codec):
    plain = softmax_accuracy("none", codec)
    assert softmax_accuracy("adam", codec) > plain - 3
