import numpy as np
import pytest

from tests.federations import Federation, link_of
from tests.own import Stochastic
from thinwire_link import CODECS, Link, parse
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.damping import Damper
from thinwire_link.protocol.feedback import ErrorFeedback, send


def stream(codec, mode, changes):
    """Send each change from a base of zeros. Return what arrived, and the last error feedback."""
    channel, feedback, arrived = Channel(codec), ErrorFeedback(), []
    for seed, change in enumerate(changes):
        base = {name: np.zeros_like(array) for name, array in change.items()}
        sent = send(channel, channel.outgoing(change, base), seed, feedback, mode)
        feedback = sent.feedback
        arrived.append(channel.decode(sent.payload, base, seed).change)
    return arrived, feedback


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("on", [[3, 0], [0, 4], [6, 0]]),
        ("auto", [[3, 0], [0, 4], [6, 0]]),
        ("off", [[3, 0], [3, 0], [3, 0]]),
        (0.375, [[3, 0], [3, 0], [0, 3.5]]),
    ],
)
def test_by_hand(mode, expected):
    arrived, _ = stream(parse("topk(k=1)"), mode, [{"w": np.array([3.0, 2.0])}] * 3)
    assert [model["w"].tolist() for model in arrived] == expected


@pytest.mark.parametrize("text", ["topk(k=5)", "topk(k=9, bits=2)", "uniform(bits=1)", "float16"])
@pytest.mark.parametrize("mode", ["auto", "on", 0.3])
def test_sent_plus_residual_is_the_sum_of_changes_in_every_tensor(text, mode, rng):
    changes = [{str(n): rng.normal(size=n + 1) for n in range(14)} for _ in range(20)]
    arrived, feedback = stream(parse(text), mode, changes)
    for name, residual in zip(changes[0], feedback.residual, strict=True):
        total = sum(change[name] for change in changes)
        np.testing.assert_allclose(
            sum(model[name] for model in arrived) + residual, total, atol=1e-9
        )


def test_keeping_everything_leaves_no_residual(rng):
    _, feedback = stream(parse("topk(fraction=1)"), "on", [{"w": rng.normal(size=9)}] * 3)
    assert not feedback.residual[0].any()


class RandomTenth:
    """Unbiased, with a squared error of nine times its input's."""

    def encode(self, arrays, seed):
        return (arrays[0] * 10 * (np.random.default_rng(seed).random(2000) < 0.1)).tobytes()

    def decode(self, payload, like, seed):
        return [np.frombuffer(payload)]


def test_auto_is_stable_where_plain_feedback_diverges(rng):
    changes = [{"w": rng.normal(size=2000)} for _ in range(60)]
    _, plain = stream(RandomTenth(), "on", changes)
    _, weighted = stream(RandomTenth(), "auto", changes)
    assert np.abs(plain.residual[0]).max() > 1e6
    assert weighted.residual[0].std() < 15
    assert weighted.weight == pytest.approx(1 / (1 + 9))


def test_a_users_codec_gets_feedback_too():
    arrived, _ = stream(Stochastic(step=1), "on", [{"w": np.full(50, 0.1)}] * 100)
    assert np.abs(sum(model["w"] for model in arrived) - 10).max() <= 1


@pytest.mark.parametrize(("attributes", "expected"), [({}, 0), ({"lookahead": 0.5}, 4)])
def test_a_users_codec_sets_the_lookahead(attributes, expected):
    link = Link(uplink=type("Mine", (RandomTenth,), attributes)())
    assert link.start_of_training({"w": np.zeros(1)}, [np.array([8.0])])["w"] == expected


@pytest.mark.parametrize("private", [False, True])
def test_a_tight_budget_only_slows_training_with_a_lookahead_or_without(private):
    goal = np.random.default_rng(0).normal(size=(40, 25)).astype(np.float32)

    def train(shard, number, weights):
        return {"w": weights["w"] + 0.8 * (goal - weights["w"])}

    link = link_of("budget(bytes=50)", "budget(bytes=50)", private=private)
    federation = Federation({"w": 0.001 * goal}, train, 1, link)
    errors = []
    for _ in range(40):
        federation.round()
        errors.append(np.linalg.norm(federation.weights["w"] - goal) / np.linalg.norm(goal))
    assert max(errors) < 1.05
    assert errors[-1] < 0.9


NOISY = [
    "qcs(k=64)",
    "qcs(variant=mmse)",
    "qcs(k=512, onebit=true)",
    "uniform(bits=1)",
    "sgq(bits=4)",
]
NEEDED = {
    "summable": "summable(ratio=20)",
    "topk": "topk(fraction=0.05, bits=2)",
    "budget": "budget(bytes=120)",
}


def final_error(federation, error, rounds):
    for _ in range(rounds):
        federation.round()
    return error()


def distance(federation, goals):
    return np.mean(np.square(federation.weights["w"] - goals.mean(axis=0), dtype=float))


def descent(link, pace, rounds=50):
    """Return the squared distance, from 1, of two nodes that go `pace` of their way a round."""
    rng = np.random.default_rng(0)
    goals = (rng.normal(size=(40, 25)) + 0.1 * rng.normal(size=(2, 40, 25))).astype(np.float32)

    def descend(shard, number, weights):
        return {"w": weights["w"] + pace * (goals[shard] - weights["w"])}

    federation = Federation({"w": 0 * goals[0]}, descend, 2, link)
    return final_error(federation, lambda: distance(federation, goals), rounds)


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
@pytest.mark.parametrize("text", [*(NEEDED.get(name, name) for name in CODECS), *NOISY])
def test_auto_converges_with_every_codec_on_either_link(text, direction):
    rounds = 50 if text.startswith(("ternary", "qcs")) else 30
    assert descent(link_of(**{direction: text}), 0.15, rounds) < 0.8


@pytest.mark.parametrize("text", ["topk(fraction=0.05)", "budget(bytes=60)", "qsgd"])
def test_auto_damps_where_late_or_noisy_messages_would_diverge(text):
    assert descent(link_of(downlink=text, error_feedback="on"), 0.6) > 50
    assert descent(link_of(downlink=text), 0.6) < 0.7  # Budgets near 60 bytes give 0.4 to 0.67.


def test_auto_damps_where_the_uplinks_noise_hides_the_downlinks_oscillation():
    assert descent(link_of("qsgd", "qsgd"), 0.6, rounds=80) < 0.1


def test_the_damper_by_hand():
    def gains(*changes):
        damper, found = Damper(), []
        for change in changes:
            g = [np.array([change])]
            damper = damper.before_sending(g).after_sending(g, [np.sign(g[0])])
            found.append(damper.gain)
        return found

    assert gains(1.0, 3, 9, 27, 81) == gains(9.0, -8, 7, -6, 5) == [1] * 5
    push, pull = 0.7 * 3 + 9, 0.7 * 9 + 27
    damped = 0.6 * push / (push + pull)
    assert gains(1.0, -3, 9, -27, 1) == pytest.approx([1, 1, 1, damped, 1.01 * damped])
