"""SecAgg+ on vectors of integers, with no Flower."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire_link import PayloadError
from thinwire_link.entropy.wire import Reader
from thinwire_link.entropy.words import write_words
from thinwire_link.secure import Stage, graph
from thinwire_link.secure.aggregator import Abandoned, Aggregator, checked_keys
from thinwire_link.secure.participant import MAX_HOLDERS, Participant

SIZE = 6


class Round:
    """`gone` has the stage at which a node falls silent."""

    def __init__(self, count, gone=None, least=0):
        self.gone, self.nodes = gone or {}, {n: Participant() for n in range(count)}
        self.vectors = np.random.default_rng(count).integers(-(2**40), 2**40, (count, SIZE))
        keys = {n: checked_keys(node.public_keys()) for n, node in self.nodes.items()}
        self.server = Aggregator(dict(self.alive(keys, Stage.TRAIN)), least or count // 2 + 1, SIZE)

    def alive(self, by_node, stage):
        return [(n, value) for n, value in by_node.items() if self.gone.get(n, 9) > stage]

    def share(self):
        for n, request in self.alive(self.server.share_requests(), Stage.SHARE):
            self.server.add_boxes(n, Reader(self.nodes[n].share(Reader(request))))
        return self

    def mask(self):
        for n, request in self.alive(self.server.mask_requests(), Stage.MASK):
            self.server.add_vector(n, self.nodes[n].mask(Reader(request), self.vectors[n]))
        return self

    def total(self, altered=lambda n, shares: shares):
        for n, request in self.alive(self.server.unmask_requests(), Stage.UNMASK):
            self.server.add_shares(n, Reader(altered(n, self.nodes[n].unmask(Reader(request)))))
        return self.server.total().astype(np.int64).tolist()

    def plain(self):
        return sum(v for _, v in self.alive(dict(enumerate(self.vectors)), Stage.MASK)).tolist()


def test_the_sum_is_exact_with_a_drop_out_at_each_stage():
    one = Round(9, dict(enumerate(Stage)))
    assert one.share().mask().total() == one.vectors[3:].sum(axis=0).tolist()


@settings(max_examples=25)
@given(count=st.integers(2, 7), stages=st.lists(st.sampled_from([*Stage, 9, 9]), max_size=7))
def test_a_majority_gives_the_exact_sum_and_fewer_give_nothing(count, stages):
    one = Round(count, dict(enumerate(stages)))
    if len(one.alive(one.nodes, Stage.UNMASK)) > count // 2:
        assert one.share().mask().total() == one.plain()
        return
    with pytest.raises(Abandoned, match=f"{count // 2 + 1} nodes"):
        one.share().mask().total()
    if len(one.alive(one.nodes, Stage.MASK)) <= count // 2:
        assert all(node.stage < Stage.UNMASK for node in one.nodes.values())


@pytest.fixture
def sparse(monkeypatch):
    monkeypatch.setattr(graph, "degree", lambda nodes: 6)


@pytest.mark.usefixtures("sparse")
def test_the_sum_is_exact_on_a_sparse_graph():
    one = Round(16, {0: Stage.TRAIN, 1: Stage.SHARE, 2: Stage.MASK, 3: Stage.UNMASK})
    assert one.share().mask().total() == one.plain()
    assert len(one.nodes[5].keys) == 7


@pytest.mark.usefixtures("sparse")
def test_two_gaps_of_half_the_degree_cut_the_graph():
    ring = list(range(16))
    assert graph.is_connected(ring, set(ring) - {1, 2, 3, 8, 9})
    assert not graph.is_connected(ring, set(ring) - {15, 0, 1, 8, 9, 10})


def test_the_degree_grows_with_the_logarithm():
    assert graph.degree(30) == 29
    assert graph.degree(100) < graph.degree(65_536) < min(2 * graph.degree(100), MAX_HOLDERS)


def test_a_node_reveals_one_of_two_shares_and_only_once():
    one = Round(3).share().mask()
    node = one.nodes[0]
    kept, other = copy.deepcopy(node), (node.place + 1) % 3
    shares = node.unmask(Reader(write_words(np.arange(3) != other, 1)))
    assert shares == b"".join(s[16:] if n == other else s[:16] for n, s in enumerate(kept.shares))
    with pytest.raises(PayloadError, match="out of turn"):
        node.unmask(Reader(b"\x07"))
    with pytest.raises(PayloadError, match="needs 2 nodes"):
        kept.unmask(Reader(bytes([1 << kept.place])))


def test_a_node_does_not_mask_for_too_few_or_twice():
    one = Round(3).share()
    node, request = one.nodes[0], one.server.mask_requests()[0]
    with pytest.raises(PayloadError, match="needs 2 nodes"):
        copy.deepcopy(node).mask(Reader(bytes([1 << node.place])), one.vectors[0])
    with pytest.raises(PayloadError, match="altered"):
        copy.deepcopy(node).mask(Reader(request[:-1] + bytes([request[-1] ^ 1])), one.vectors[0])
    node.mask(Reader(request), one.vectors[0])
    with pytest.raises(PayloadError, match="out of turn"):
        node.mask(Reader(request), one.vectors[0])


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        ([4, 2, 0], "majority"),
        ([1, 1, 0], "majority"),
        ([3, 2, 0], "same key"),
        ([255, 9], "limit"),
    ],
)
def test_a_node_refuses_a_weak_round(head, cause):
    with pytest.raises(PayloadError, match=cause):
        Participant().share(Reader(bytes(head) + 3 * Participant().public_keys()[:64]))


def test_a_false_share_or_key_never_gives_a_wrong_sum():
    with pytest.raises(Abandoned, match="false share"):
        Round(3).share().mask().total(lambda n, shares: shares if n else shares[::-1])
    with pytest.raises(PayloadError, match="unusable"):
        checked_keys(bytes(72))
