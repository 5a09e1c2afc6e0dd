import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clients.shards.partitions import split
from tests.support import toy_dataset
from thinwire_link.common.errors import InputError

DATA = toy_dataset(np.arange(1000) % 10, groups={"recording": np.arange(1000) // 25})
KINDS = ["iid", "blocks", "dirichlet(alpha=0.3)", "classes(per_node=4)", "groups(key=recording)"]


def assert_disjoint_and_complete(parts, nodes):
    assert len(parts) == nodes
    assert sorted(np.concatenate(parts)) == list(range(1000))


def counts(parts):
    return np.array([np.bincount(DATA.y_train[part], minlength=10) for part in parts])


@pytest.mark.parametrize("text", KINDS)
@given(nodes=st.integers(3, 40), seed=st.integers(0, 99))
def test_seeded_disjoint_and_complete(text, nodes, seed):
    parts = split(text, DATA, nodes, seed)
    assert_disjoint_and_complete(parts, nodes)
    assert all(map(np.array_equal, parts, split(text, DATA, nodes, seed)))


@pytest.mark.parametrize("text", [kind for kind in KINDS if kind != "blocks"])
def test_another_seed_differs(text):
    assert not all(map(np.array_equal, split(text, DATA, 10, 0), split(text, DATA, 10, 1)))


@pytest.mark.parametrize("alpha", ["1e-320", "1e-6", "0.01", "100", "1e308", "1e999"])
def test_dirichlet_ends_at_any_alpha_with_the_smallest_size_asked(alpha):
    parts = split(f"dirichlet(alpha={alpha}, min_size=9)", DATA, 100, 0)
    assert_disjoint_and_complete(parts, 100)
    assert min(map(len, parts)) >= 9


def test_alpha_sets_the_skew():
    assert (counts(split("dirichlet(alpha=1e-6)", DATA, 5, 0)).max(axis=0) == 100).all()
    assert np.abs(counts(split("dirichlet(alpha=1e9)", DATA, 5, 0)) - 20).max() <= 1


def test_classes_are_consecutive_and_wrap():
    held = counts(split("classes(per_node=2)", DATA, 10, 0))
    assert np.array_equal(held, 50 * (np.eye(10) + np.roll(np.eye(10), 1, axis=1)))
    held = counts(split("classes(per_node=2)", DATA, 5, 0))
    assert np.array_equal(held, 100 * np.repeat(np.eye(5), 2, axis=1))


def test_blocks_and_groups_keep_neighbours_together():
    assert split("blocks", DATA, 4, 0)[1].tolist() == list(range(250, 500))
    for part in split("groups(key=recording)", DATA, 8, 0):
        assert np.unique(part // 25, return_counts=True)[1].tolist() == [25] * 5


@pytest.mark.parametrize(
    ("text", "nodes", "message"),
    [
        ("iid", 1001, "1000 training samples are too few for 1001 nodes"),
        ("dirichlet(alpha=0)", 2, "alpha: should be greater than 0"),
        ("dirichlet(min_size=501)", 2, "2 nodes cannot each get 501"),
        ("classes(per_node=11)", 2, "there are 10 classes"),
        ("classes(per_node=2)", 4, "cannot hold 10 classes"),
        ("classes(per_node=10)", 101, "class 0 has 100 samples for 101 nodes"),
        ("groups(key=speaker)", 2, "no groups called 'speaker'.*it has recording"),
        ("groups", 41, "40 groups are too few"),
    ],
)
def test_an_impossible_request_is_refused(text, nodes, message):
    with pytest.raises(InputError, match=f"partition: .*{message}"):
        split(text, DATA, nodes, 0)
