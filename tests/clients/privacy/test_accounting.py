import dp_accounting
import numpy as np
import pytest
from scipy import stats

from clients.privacy import parse
from clients.privacy.accounting import Steps, epsilon, noise_multiplier
from clients.privacy.sampling import fill_gaussian, poisson_batches, spaced_batches
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KeyStream

REPLACE = dp_accounting.NeighboringRelation.REPLACE_ONE


def by_the_library(accountant, steps, delta=1e-5):
    noise = dp_accounting.GaussianDpEvent(steps.noise)
    step = dp_accounting.PoissonSampledDpEvent(steps.rate, noise)
    return accountant.compose(step, steps.count).get_epsilon(delta)


@pytest.mark.parametrize("target", [0.1, 1, 8])
@pytest.mark.parametrize(("rate", "count"), [(50 / 6000, 1200), (1.0, 30)])
def test_the_noise_spends_the_budget_and_no_more(target, rate, count):
    steps = Steps(rate=rate, noise=noise_multiplier(rate, count, target, 1e-5), count=count)
    assert 0.995 * target < (ours := epsilon([steps], 1e-5)) <= target
    finer = dp_accounting.pld.PLDAccountant(REPLACE, value_discretization_interval=target / 4e4)
    assert 0.99 * ours < by_the_library(finer, steps) <= ours * (1 + 1e-4)


def test_epsilon_is_that_of_two_gaussians_two_clips_apart():
    """Balle and Wang (2018), theorem 8, for a sample that is replaced by its opposite."""
    found, distance = epsilon([Steps(rate=1, noise=4, count=9)], 1e-5), 2 * 3 / 4
    below, above = (stats.norm.cdf(s * distance / 2 - found / distance) for s in (1, -1))
    assert 0.9e-5 < below - np.exp(found) * above <= 1e-5


def test_stored_steps_keep_their_total_and_new_ones_add_to_it():
    """Abadi et al. give ε = 1.26 for these steps, by an older conversion of the Rényi bound."""
    stored = Steps(rate=0.01, noise=4, count=10_000, relation="add or remove")
    assert (total := epsilon([stored], 1e-5)) == pytest.approx(1.035, abs=0.002)
    little, much = (Steps(rate=0.01, noise=4, count=count) for count in (1, 10_000))
    assert total <= epsilon([stored, little], 1e-5) < 1.05
    assert epsilon([stored, much], 1e-5) > epsilon([much], 1e-5) + 0.2


def test_without_sampling_steps_compose_as_one_gaussian():
    three, four = (Steps(rate=1, noise=1 / n, count=1) for n in (3, 4))
    assert epsilon([three, four], 1e-5) == pytest.approx(
        epsilon([Steps(rate=1, noise=1 / 5, count=1)], 1e-5), rel=0.002
    )


@pytest.mark.parametrize("text", ["dp-sgd(epsilon=0.02, delta=1e-12)", "dp-sgd(epsilon=10000)"])
def test_the_ends_of_the_range_can_be_calibrated(text):
    wanted = parse(text)
    noise = noise_multiplier(0.1, 100, wanted.epsilon, wanted.delta)
    assert epsilon([Steps(rate=0.1, noise=noise, count=100)], wanted.delta) <= wanted.epsilon


@pytest.mark.parametrize(
    "text",
    ["dp-sgd(epsilon=0)", "dp-sgd(delta=1)", "dp-sgd(clip=-1)", "dp-sgd(eps=1)", "os:getpid"],
)
def test_bad_options_are_refused(text):
    with pytest.raises(InputError):
        parse(text)


def test_each_sample_joins_each_batch_independently():
    batches = poisson_batches(40, 0.1, 5000, KeyStream(bytes(16)))
    joined = np.array([np.bincount(batch, minlength=40) for batch in batches])
    assert joined.max() == 1
    assert np.abs(joined.mean(axis=0) - 0.1).max() < 0.016
    assert joined.sum(axis=1).var() == pytest.approx(40 * 0.1 * 0.9, rel=0.06)
    assert np.abs(np.corrcoef(joined.T) - np.eye(40)).max() < 0.06
    assert not all(map(len, batches))


def test_a_row_is_in_a_batch_at_most_once_and_with_the_chance_that_is_accounted_for():
    """Window i has the rows i to i + 4."""
    batches = spaced_batches(43, 5, 0.3, 4000, KeyStream(bytes(16)))
    rows = np.array([np.bincount((b[:, None] + range(5)).ravel(), minlength=47) for b in batches])
    assert rows.max() == 1
    assert np.abs(rows.mean(axis=0)[4:-4] - 0.3).max() < 0.03
    assert set(np.concatenate(batches)) == set(range(43))


def test_the_noise_is_normal():
    fill_gaussian(values := np.empty(200_000, np.float32), 3.0, KeyStream(bytes(16)))
    assert stats.kstest(values / 3, "norm").pvalue > 0.01
    assert len(np.unique(values)) > 199_000
    assert abs(np.corrcoef(values[:12_288] ** 2, values[12_288:24_576] ** 2)[0, 1]) < 0.03
