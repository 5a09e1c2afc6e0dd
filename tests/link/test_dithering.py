import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Federation, link_of
from tests.link.roundtrip import through, vectors
from thinwire_link import parse
from thinwire_link.codecs.context import CodecContext, WrongDecodeError
from thinwire_link.common.errors import InputError
from thinwire_link.protocol import frames

MANY = 40_000


def repeated(text, *values):
    """Return many independent decodes of each value, a column for each."""
    return through(text, np.tile(values, (MANY, 1)))


def test_qsgd_is_unbiased_with_the_variance_of_a_coin():
    sent = repeated("qsgd(levels=2)", 4.0, 0.5, -3.0, 0.0)
    assert [set(column) for column in sent.T] == [{4}, {0, 2}, {-2, -4}, {0}]
    assert sent.mean(axis=0) == pytest.approx([4, 0.5, -3, 0], abs=0.02)
    assert sent.var(axis=0) == pytest.approx([0, 4 * 3 / 16, 4 / 4, 0], abs=0.02)


@given(vectors, st.integers(1, 300))
def test_errors_stay_within_a_step_and_half_a_step(x, levels):
    x, step = x.astype(float), float(np.abs(x).max()) / levels * (1 + 1e-6)
    assert np.abs(through(f"qsgd(levels={levels})", x) - x).max() <= step
    assert np.abs(through(f"dithered(levels={levels})", x) - x).max() <= step / 2


def test_dithered_error_is_uniform_whatever_the_value():
    values = (4.0, 0.5, -3.0, 0.0)
    errors = repeated("dithered(levels=2)", *values) - values
    assert errors.mean(axis=0) == pytest.approx(0, abs=0.015)
    assert errors.var(axis=0) == pytest.approx(4 / 12, abs=0.01)
    assert np.histogram(errors[:, 1], 4, (-1, 1))[0] / MANY == pytest.approx(0.25, abs=0.01)


def test_dithered_sends_the_symbols_of_qsgd_and_errs_less_on_a_gaussian(rng):
    x = rng.normal(size=100_000)
    assert parse("dithered").encode([x], 5) == parse("qsgd").encode([x], 5)
    peak = np.abs(x).max()
    assert np.mean((through("dithered", x) - x) ** 2) == pytest.approx(peak**2 / 12, rel=0.02)
    expected = np.mean(np.abs(x) * (peak - np.abs(x)))
    assert np.mean((through("qsgd", x) - x) ** 2) == pytest.approx(expected, rel=0.02)


def test_each_bucket_has_its_own_scale():
    x = [1.0, -1.0, 64.0, 0.0, -0.25]
    assert through("qsgd(bucket=2)", x).tolist() == x


def test_clipping_limits_to_standard_deviations_and_spares_a_constant():
    x = np.array([4.0, -4.0, 0, 0, 0, 0, 0, 0])
    assert through("qsgd(clip=1.5)", x).tolist() == [3, -3, 0, 0, 0, 0, 0, 0]
    assert through("qsgd(clip=1.5)", [2.0, 2.0]).tolist() == [2, 2]


def assisted(text, x, side):
    codec = parse(text)
    payload = codec.given(CodecContext(assisted=True)).encode([x], 3)
    return codec.given(CodecContext(side=side)).decode(payload, [x], 3)[0], payload


@pytest.mark.parametrize("coarse", [6, 4, 3, 2])
def test_nested_equals_dithered_while_the_side_information_is_near(coarse, rng):
    x = rng.uniform(-1, 1, 3000)
    modulus, step = 12 // coarse, np.abs(x).max() / 12
    side = x + 0.999 * (modulus - 1) * step / 2 * rng.uniform(-1, 1, x.size)
    sent, payload = assisted(f"nested(levels=12, coarse={coarse})", x, [side])
    np.testing.assert_allclose(sent, through("dithered(levels=12)", x, seed=3), atol=1e-12)
    assert len(payload) <= x.size * np.log2(modulus) / 8 + 30


def test_nested_with_shrinking_errs_by_its_formula(rng):
    x = rng.uniform(-1, 1, 5000)
    side, step = x + 0.1, np.abs(x).max() / 3
    errors = assisted("nested(shrink=0.5)", x, [side])[0] - x
    assert errors.mean() == pytest.approx((1 - 0.25) * 0.1, abs=0.003)
    assert errors.var() == pytest.approx(0.25 * step**2 / 12, rel=0.05)


def test_one_wrapped_value_or_no_side_information_is_detected(rng):
    x = rng.uniform(-1, 1, 3000)
    side = x.copy()
    side[17] += np.abs(x).max()
    for wrong in ([side], None):
        with pytest.raises(WrongDecodeError):
            assisted("nested", x, wrong)


def test_nested_levels_must_nest():
    with pytest.raises(InputError, match="no remainder"):
        parse("nested(levels=5, coarse=2)")


def test_on_a_link_near_nodes_save_bytes_and_a_far_one_is_asked_again(rng):
    common = rng.uniform(-1, 1, 4000).astype(np.float32)

    def train(shard, number, weights):
        return {"w": weights["w"] + (-common if shard == 3 else common)}

    federation = Federation({"w": 0 * common}, train, 4, link_of("nested(levels=8, coarse=2)"))
    metrics = federation.round()
    traffic = [metrics.traffic[outcome.node_id] for outcome in metrics.outcomes]
    plain, _, nested, far = (node.bytes_up for node in traffic)
    assert [node.resent for node in traffic] == [False, False, False, True]
    assert nested < 0.55 * plain
    assert far == pytest.approx(plain + nested, rel=0.02)
    replies = [r for shard, _, r in federation.grid.log if shard == 3 and frames.LINK in r.content]
    assert far == sum(len(frames.frame_of(reply.content)) for reply in replies)
    assert np.abs(federation.weights["w"] - common / 2).max() <= 1 / 16
