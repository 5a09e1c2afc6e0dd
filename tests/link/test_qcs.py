import numpy as np
import pytest
from scipy.linalg import hadamard as sylvester

from tests.link.roundtrip import through
from thinwire_link import parse
from thinwire_link.codecs.qcs import hadamard
from thinwire_link.common.errors import InputError


def test_the_fast_transform_is_sylvesters_matrix():
    assert np.array_equal(hadamard(np.eye(16)), sylvester(16))


def test_gamma_by_hand():
    assert parse("qcs(levels=2)").gamma(8, 4) == pytest.approx(1 + 8 * np.log(4) / 48)


@pytest.mark.parametrize("options", ["k=16", "k=11, levels=3", "k=64", "k=32, onebit=true"])
def test_unbiased_within_its_bound_and_mmse_within_its_own(options, rng):
    bucket = rng.normal(size=64)
    x, codec = np.tile(bucket, 4000), parse(f"qcs(bucket=64, {options})")
    gamma = codec.gamma(64, codec.k)
    sent = through(f"qcs(bucket=64, {options})", x)
    assert np.abs(sent.reshape(-1, 64).mean(axis=0) - bucket).max() < 4.5 * np.sqrt(gamma / 4000)
    assert np.sum((sent - x) ** 2) <= gamma * (x @ x)
    shrunk = through(f"qcs(bucket=64, {options}, variant=mmse)", x)
    np.testing.assert_allclose(shrunk, sent / (1 + gamma), atol=1e-5)
    assert np.sum((shrunk - x) ** 2) <= (1 - 1 / (1 + gamma)) * (x @ x)


def test_all_coefficients_and_many_levels_give_the_input_back(rng):
    x = rng.normal(size=150)
    np.testing.assert_allclose(through("qcs(bucket=64, k=64, levels=100000)", x), x, atol=1e-4)


def test_its_size_is_within_the_papers_gain(rng):
    x = rng.normal(size=512 * 200)
    assert len(parse("qcs").encode([x], 0)) <= 200 * (128 * np.log2(3) / 8 + 4)


def test_more_coefficients_than_values_are_refused():
    with pytest.raises(InputError, match="at most the bucket's 8"):
        parse("qcs(k=9, bucket=8)")
