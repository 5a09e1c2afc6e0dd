from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.scheduling import schedules
from tests.federations import Federation
from thinwire_link.common.errors import InputError

sizes = st.integers(1, 12).flatmap(lambda k: st.tuples(st.just(k), st.integers(1, k)))


def rounds(text, nodes, active, count):
    schedule, rng = schedules.parse(text), np.random.default_rng(0)
    return [sorted(schedule(n + 1, range(nodes), active, rng)) for n in range(count)]


def turns(picked):
    return [count for _, count in sorted(Counter(np.concatenate(picked)).items())]


def test_the_window_is_unfair():
    assert turns(rounds("window", 9, 4, 6)) == [1, 2, 3, 4, 4, 4, 3, 2, 1]


@given(sizes)
def test_the_window_repeats_after_its_last_start(size):
    nodes, active = size
    period = nodes - active + 1
    picked = rounds("window", nodes, active, 2 * period)
    assert picked[:period] == picked[period:]
    assert picked[:period] == [list(range(first, first + active)) for first in range(period)]


def test_round_robin_by_hand():
    assert rounds("round-robin", 3, 2, 4) == [[0, 1], [1, 2], [0, 2], [0, 1]]
    assert rounds("round-robin(stride=2)", 4, 1, 5) == [[0], [2], [1], [3], [0]]


@given(sizes, st.integers(1, 14))
def test_round_robin_is_fair_at_any_stride(size, stride):
    nodes, active = size
    assert turns(rounds(f"round-robin(stride={stride})", nodes, active, nodes)) == [active] * nodes


@given(sizes, st.sampled_from(list(schedules.SCHEDULES)))
def test_so_many_distinct_shards_are_active(size, text):
    assert all(len(set(shards)) == size[1] for shards in rounds(text, *size, 15))


def test_a_function_of_ones_own_needs_no_factory():
    assert rounds("tests.own:evens", 5, 2, 1) == [[0, 2, 4]]
    assert rounds("tests.own:fixed(rounds=[[3]])", 5, 2, 1) == [[3]]


def test_schedules_name_shards_and_pass_over_empty_ones():
    options = {"active_nodes": 2, "schedule": schedules.Window(), "examples": [1, 0, 1, 1]}
    federation = Federation({"w": np.zeros(1)}, lambda shard, number, w: w, 4, **options)
    for _ in range(3):
        federation.round()
    assert sorted(federation.received) == [(1, 0), (1, 2), (2, 2), (2, 3), (3, 0), (3, 2)]


def test_a_function_that_returns_no_shards_is_named():
    federation = Federation({"w": np.zeros(1)}, None, 2, schedule=lambda *_: None)
    with pytest.raises(InputError, match="schedule: it returned None"):
        federation.round()


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n2,3,4\n",
        "\ufeff0;1;\r\n2;3;4\r\n;;\r\n",
        "# my plan\n0 1  # the first\n\n2\t3\t4",
        '"0","1",""\n2.0, 3.0, 4.0\n',
        "[[0, 1],\n [2, 3, 4]]",
        "0E+00 1.000e+00\n2.000e+00 3.000e+00 4.000e+00\n",
    ],
)
def test_a_file_is_read_as_people_save_it_and_repeats(text, tmp_path):
    (path := tmp_path / "my plan.csv").write_text(text, encoding="utf-8", newline="")
    assert rounds(str(path), 5, 1, 3) == [[0, 1], [2, 3, 4], [0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round,node\n1,2", "line 1: 'round' is not a shard"),
        ("0,1\n\n1.5", "line 3: '1.5' is not a shard"),
        ("0,1\n#REF!,2", "line 2: '#REF!' is not a shard"),
        ("-1", "'-1' is not a shard"),
        ("1,1,0,0", "has shard 1 twice"),
        ("# nothing", "is empty"),
        ("0\n5", "line 2 names shard 5, but those of this run are 0 to 4"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "plan.txt").write_text(text)
    with pytest.raises(InputError, match=f"plan.txt.*{message}"):
        schedules.parse("plan.txt", tmp_path).check(5)
