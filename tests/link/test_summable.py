"""`summable`: its sums, its sizes, and the factors that it learns on a link."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Asynchronous, Federation, link_of
from thinwire_link import PayloadError, parse
from thinwire_link.codecs.context import CodecContext
from thinwire_link.codecs.summable.integers import Integers
from thinwire_link.entropy.wire import Reader
from thinwire_link.entropy.words import read_words, write_words

SHAPES = [(120, 40), (40,), (3, 3, 4, 30), (7,)]


def arrays(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(scale * rng.normal(size=shape)).astype(np.float32) for shape in SHAPES]


@given(bits=st.integers(1, 64), seed=st.integers(0, 99), count=st.integers(0, 20))
def test_words_of_any_width_come_back(bits, seed, count):
    values = np.random.default_rng(seed).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), count)
    data = write_words(values, bits)
    assert len(data) == -(-count * bits // 8)
    assert read_words(Reader(data), count, bits).tolist() == values.tolist()


def test_integers_with_different_steps_add_exactly():
    total = Integers.total([Integers(np.array([1, -3]), 5, 0), Integers(np.array([3, 1]), 7, -2)])
    again = Integers.read(Reader(total.to_bytes()), 2)
    assert again.values(0).tolist() == [5 + 21 / 4, -15 + 7 / 4]


@given(scales=st.lists(st.sampled_from([0, 0.01, 0.3, 1, 50]), min_size=1, max_size=5))
def test_the_sum_of_payloads_decodes_to_the_sum_of_their_arrays(scales):
    codec, like = parse("summable(ratio=40)"), arrays(0)
    payloads = [codec.encode(arrays(n, scale), 5) for n, scale in enumerate(scales)]
    each = zip(*(codec.decode(payload, like, 5) for payload in payloads), strict=True)
    for found, terms in zip(codec.decode(codec.add(payloads, like, 5), like, 5), each, strict=True):
        np.testing.assert_allclose(found, sum(terms), atol=1e-5 * max(scales))


@pytest.mark.parametrize("ratio", [5, 20, 100])
@pytest.mark.parametrize("shapes", [SHAPES, [(20_000,)]], ids=["layers", "one vector"])
def test_two_rounds_keep_the_ratio(ratio, shapes, rng):
    initial = {str(n): np.zeros(shape, np.float32) for n, shape in enumerate(shapes)}

    def train(shard, number, weights):
        return {name: w + rng.normal(size=w.shape).astype("f4") for name, w in weights.items()}

    codec = f"summable(ratio={ratio})"
    federation = Federation(initial, train, 1, link_of(codec, codec))
    first, second = (next(iter(federation.round().traffic.values())).bytes_up for _ in range(2))
    allowed = sum(array.nbytes for array in initial.values()) / ratio
    assert first <= allowed
    assert first + second <= 2 * allowed
    assert ratio == 5 or first + second > 1.6 * allowed


def test_after_one_step_the_factor_holds_a_matrix_of_low_rank(rng):
    matrix = [(rng.normal(size=(80, 2)) @ rng.normal(size=(2, 50))).astype(np.float32)]
    codec = parse("summable(ratio=30, bits=10)")
    first, memory = codec.decode_and_remember(codec.encode(matrix, 1), matrix, 1)
    [second] = codec.given(CodecContext(memory=memory)).round_trip(*matrix, seed=2)
    errors = [np.linalg.norm(x - matrix[0]) / np.linalg.norm(matrix[0]) for x in (*first, second)]
    assert errors[0] > 0.9
    assert errors[1] < 0.02
    with pytest.raises(PayloadError, match="memory is not of this model"):
        codec.given(CodecContext(memory=memory[:-1])).encode(matrix, 2)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    "downlink",
    ["summable(ratio=200)", "summable(ratio=100)", "none", "budget(ratio=100)", "float16"],
)
def test_the_uplink_learns_its_factors_from_any_downlink(downlink, asynchronous, rng):
    """With random factors, 20 rounds would leave over 0.7 of the error."""
    target = (rng.normal(size=(200, 2)) @ rng.normal(size=(2, 200))).astype(np.float32)

    def train(shard, number, weights):
        return {"w": weights["w"] + np.float32(0.2) * (target - weights["w"])}

    initial, link = {"w": np.zeros_like(target)}, link_of("summable(ratio=200)", downlink)
    if asynchronous:
        federation = Asynchronous(initial, train, [1, 1.1], link, size=2)
    else:
        federation = Federation(initial, train, 3, link, active_nodes=2)
    for _ in range(20):
        assert not any(node.resent for node in federation.round().traffic.values())
    assert np.linalg.norm(federation.weights["w"] - target) < 0.3 * np.linalg.norm(target)


def test_a_ratio_that_is_too_high_keeps_rank_one():
    high, higher = parse("summable(ratio=1000)"), parse("summable(ratio=1e9)")
    assert high.encode(arrays(0), 0) == higher.encode(arrays(0), 0)
    assert np.linalg.matrix_rank(higher.round_trip(*arrays(0))[0], tol=1e-4) == 1
