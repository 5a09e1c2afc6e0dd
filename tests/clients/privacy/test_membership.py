"""The membership test of `benchmarks.membership`, with few runs."""

import numpy as np
import pytest

from benchmarks.membership import audit, lower_bound


def test_the_bound_of_a_perfect_guess_by_hand():
    surely = 0.025 ** (1 / 100)
    bound = lower_bound(np.ones(100), np.zeros(100), 0.5)
    assert bound == pytest.approx(np.log(surely / (1 - surely)), abs=1e-3)


@pytest.mark.parametrize("noise", ["secret", "seed"])
def test_only_known_noise_gives_a_planted_row_away(noise):
    reported, bound = audit("row", f"dp-sgd(epsilon=1, noise={noise})", runs=30, seed=0)
    assert (bound > reported) == (noise == "seed")
