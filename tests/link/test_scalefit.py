import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.link.roundtrip import through, vectors
from thinwire_link import parse
from thinwire_link.codecs.context import CodecContext
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.feedback import ErrorFeedback, send


def test_one_refit_by_hand():
    x = [4.0, -3.0, 2.5, 1.75]
    assert through("scalefit(refits=0, rounding=nearest)", x).tolist() == [4, -4, 4, 0]
    scale = 9.5 / 3
    expected = [scale, -scale, scale, scale]
    assert through("scalefit(refits=1, rounding=nearest)", x) == pytest.approx(expected)


def test_without_refits_it_is_qsgd(rng):
    x = rng.normal(size=500).astype(np.float32)
    np.testing.assert_allclose(
        through("scalefit(bits=3, refits=0)", x), through("qsgd(levels=3)", x), atol=1e-6
    )


@given(vectors, st.sampled_from(["scalefit", "sgq"]), st.integers(2, 6))
def test_with_nearest_rounding_no_refit_raises_the_error(x, name, bits):
    x = x.astype(float)
    texts = [f"{name}(bits={bits}, refits={refits}, rounding=nearest)" for refits in range(5)]
    errors = [np.sum((through(text, x) - x) ** 2) for text in texts]
    assert np.diff(errors).max() <= 1e-9 * (x @ x)


@pytest.mark.parametrize("name", ["scalefit", "sgq", "lossaware"])
def test_the_scale_of_the_data_changes_nothing_and_bits_help(name, rng):
    x = rng.normal(size=2000)
    assert np.array_equal(through(name, x * 2.0**-30), through(name, x) * 2.0**-30)
    coarse, fine = (np.mean((through(f"{name}(bits={bits})", x) - x) ** 2) for bits in (2, 8))
    assert fine < coarse / 4


def test_the_cotangent_levels():
    seven = [1, 1.254, 1.5915, 2.0765, 2.8578, 4.3813, 8.8752]
    assert parse("sgq(bits=4)").levels.tolist() == [*(-x for x in seven[::-1]), 0, *seven]
    assert parse("sgq").levels.tolist() == [-1, 0, 1]
    levels = parse("sgq(bits=8)").levels
    assert (levels.size, round(levels[-1], 2), np.diff(levels).min() > 0) == (255, 161.7, True)


def test_projection_is_unbiased_between_uneven_levels_and_keeps_the_levels():
    sent = through("sgq(bits=3, refits=0)", np.tile([3.7321, 1.0, 2.2321], (40_000, 1)))
    assert sent.mean(axis=0) == pytest.approx([3.7321, 1, 2.2321], abs=0.015)
    assert sent.var(axis=0) == pytest.approx([0, 0, 0.5 * 1.5], abs=0.015)


def loss_aware(text, x, curvature):
    codec = parse(text).given(CodecContext(curvature=[curvature]))
    return codec.decode(codec.encode([x], 0), [x], 0)[0]


def test_loss_aware_by_hand():
    sent = loss_aware("lossaware", np.array([4.0, -3.0, 0.5]), np.array([1.0, 3.0, 9.0]))
    assert sent.tolist() == [(4 + 3 * 3) / 4, -(4 + 3 * 3) / 4, 0]


def test_the_weighted_error_never_rises_and_ends_orthogonal(rng):
    x, curvature = rng.normal(size=900), rng.uniform(0.1, 1, 900)
    results = [loss_aware(f"lossaware(bits=3, refits={n})", x, curvature) for n in range(8)]
    assert np.diff([curvature @ (sent - x) ** 2 for sent in results]).max() <= 1e-9
    assert (curvature * results[-1]) @ (results[-1] - x) == pytest.approx(0, abs=1e-4)
    assert np.array_equal(loss_aware("lossaware(bits=3, refits=7)", x, 64 * curvature), results[-1])
    assert np.array_equal(loss_aware("lossaware", x, np.full(900, 7.0)), through("lossaware", x))


@pytest.mark.parametrize("feedback", ["auto", "off"])
def test_a_link_tracks_the_curvature(feedback):
    channel, base, state = Channel(parse("lossaware")), {"w": np.zeros(2)}, ErrorFeedback()
    sent = send(channel, channel.outgoing({"w": np.array([4.0, 3.0])}, base), 0, state, feedback)
    assert channel.decode(sent.payload, base, 0).change["w"] == pytest.approx(25 / 7)
    second = channel.outgoing({"w": np.array([0.0, 1.0])}, base)
    [curvature] = send(channel, second, 1, sent.feedback, feedback).feedback.curvature
    assert curvature**2 == pytest.approx([0.09 * 16, 0.09 * 9 + 0.1])


def test_onebit_has_two_means_for_each_index_of_the_first_axis():
    x = np.array([[1.0, 3.0, -2.0, 0.0], [5.0, 7.0, 6.0, 2.0]])
    assert through("onebit", x).tolist() == [[2, 2, -1, -1], [5, 5, 5, 5]]
    assert through("onebit", x.ravel()).tolist() == [4, 4, -1, -1, 4, 4, 4, 4]


@given(vectors, st.integers(1, 70))
def test_onebit_keeps_each_groups_sum_and_errs_at_right_angles(x, bucket):
    x = x.astype(float)
    sent, scale = through(f"onebit(bucket={bucket})", x), np.abs(x).sum()
    sums = np.add.reduceat(x - sent, range(0, x.size, bucket))
    assert np.abs(sums).max() <= 1e-6 * scale
    assert abs((x - sent) @ sent) <= 1e-6 * (x @ x)


def test_sign_by_hand_with_a_short_last_bucket():
    x = [1.0, -3.0, 0.0, 4.0, -8.0]
    assert through("sign(bucket=2)", x).tolist() == [2, -2, -2, 2, -8]


@given(vectors)
def test_no_other_scale_gives_signs_less_error(x):
    x = x.astype(float)
    sent = through("sign", x)
    assert all(np.sum((x - sent) ** 2) <= np.sum((x - c * sent) ** 2) for c in (0.99, 1.01))
