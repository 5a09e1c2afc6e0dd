import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clients.shards import Sharding, rebalanced, remarks
from tests.support import toy_dataset
from thinwire_link.common.errors import InputError

DATA = toy_dataset(np.arange(5000) % 10, np.arange(200) % 10)


@pytest.fixture
def on_disk(tmp_path):
    def plan(*indices, **options):
        for number, index in enumerate(indices, 1):
            (tmp_path / f"model{number}").mkdir(exist_ok=True)
            np.save(tmp_path / f"model{number}" / "index.npy", index)
        return Sharding(folder=tmp_path, **options).plan(DATA, len(indices))

    return plan


def test_folders_are_in_natural_order_and_litter_is_passed_over(on_disk, tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    plan = on_disk(*([number] for number in range(12)))
    assert [shard.train.tolist() for shard in plan.shards] == [[number] for number in range(12)]


@pytest.mark.parametrize(
    "index", [[3.0, 7.0], [[3], [7]], [[3, 7]], np.uint16([3, 7]), np.isin(np.arange(5000), [3, 7])]
)
def test_indices_as_people_save_them(on_disk, index):
    assert on_disk(index).shards[0].train.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([5000], "holds 5000, .* from 0 to 4999"),
        ([-2], "holds -2"),
        ([1.5], "holds 1.5"),
        ([np.nan], "holds nan"),
        ([[1, 2], [3, 4]], r"has shape \(2, 2\)"),
        (["1"], "holds <U1"),
        (np.array([1, None]), "is not a whole array of numbers"),
    ],
)
def test_bad_indices_name_their_file(on_disk, index, message):
    with pytest.raises(InputError, match=f"model2/index.npy {message}"):
        on_disk([0], index)


def test_the_folders_must_match_the_nodes(on_disk, tmp_path):
    on_disk([0], [1])
    with pytest.raises(InputError, match="has 2 node folders, but the run has 3"):
        Sharding(folder=tmp_path).plan(DATA, 3)
    (tmp_path / "model3").mkdir()
    with pytest.raises(InputError, match=r"model3 has no index\.npy"):
        Sharding(folder=tmp_path).plan(DATA, 3)


def test_evl_index_wins_and_otherwise_the_test_set_follows_the_labels(on_disk, tmp_path):
    plan = on_disk([0, 10, 20, 1], [30])
    tests = [np.bincount(DATA.y_test[shard.evaluation]).tolist() for shard in plan.shards]
    assert tests == [[15, 20], [5]]
    assert not set(plan.shards[0].evaluation) & set(plan.shards[1].evaluation)
    np.save(tmp_path / "model2" / "evl_index.npy", [199, 4])
    assert on_disk([0], [30]).shards[1].evaluation.tolist() == [199, 4]
    np.save(tmp_path / "model2" / "evl_index.npy", [200])
    with pytest.raises(InputError, match=r"evl_index\.npy holds 200"):
        on_disk([0], [30])


def test_shared_indices_join_every_node_once_and_are_judged_on_test_samples(on_disk, tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 2])
    np.save(tmp_path / "b.npy", [2, 12])
    plan = on_disk([0, 1], [5], [], shared_files=[tmp_path / "a.npy", tmp_path / "b.npy"])
    expected = [[0, 1, 2, 12], [5, 1, 2, 12], [1, 2, 12]]
    assert [shard.train.tolist() for shard in plan.shards] == expected
    assert sorted(DATA.y_test[plan.shared_evaluation]) == [1, 2, 2]


def test_shared_per_class():
    plan = Sharding(partition="classes(per_node=1)", shared_per_class=10).plan(DATA, 10)
    assert np.array_equal(plan.label_counts(10), 10 + 490 * np.eye(10))


def test_a_noisy_node_has_random_images_and_a_tenth_of_its_labels_right(on_disk):
    shard = on_disk([0], [999_999] * 3999 + [-1]).shards[1]
    assert (len(shard.train), shard.noisy) == (4000, True)
    assert shard.train.max() > 4900
    assert np.mean(DATA.y_train[shard.train] == shard.labels) == pytest.approx(0.1, abs=0.02)


def test_validation_samples_reach_no_node(on_disk):
    assert not len(Sharding().plan(DATA, 3).validation)
    plan = on_disk(np.arange(5000), [-1] * 500, validation_fraction=0.1, shared_per_class=50)
    assert np.bincount(DATA.y_train[plan.validation]).tolist() == [50] * 10
    assert len(plan.shards[0].train) == 4500
    for shard in plan.shards:
        assert not set(shard.train) & set(plan.validation)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_rebalancing_keeps_the_smallest_count_of_each_class_or_everything(labels):
    labels = np.array(labels)
    kept = rebalanced(labels, 3, np.random.default_rng(0))
    counts = np.bincount(labels, minlength=3)
    expected = [counts.min()] * 3 if counts.all() else counts.tolist()
    assert np.bincount(labels[kept], minlength=3).tolist() == expected
    assert len(set(kept)) == len(kept)


def test_unusual_shards_get_a_warning(on_disk):
    plan = on_disk([], [1, 2], np.arange(100), [-1] * 200, [*range(10), *range(10, 900, 10)])
    assert remarks(plan, 10, batch_size=50, rebalance=True) == [
        "empty shards, which never train: 0",
        "shards with less than one batch of 50: 1, 4",
        "noisy shards, which train on wrong labels: 3",
        "shards that lack a class, and so are not rebalanced: 1",
    ]
    with pytest.raises(InputError, match="every shard is empty"):
        on_disk(*[[]] * 5)
