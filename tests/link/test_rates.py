import numpy as np
import pytest

from tests.federations import Federation, link_of
from tests.link.roundtrip import entropy
from thinwire_link import parse


def test_entropy_of_constant_balanced_and_any_symbols(rng):
    assert entropy(np.full(9, 3)) == 0
    assert entropy(np.arange(64) % 2) == 64
    assert 0 < entropy(rng.integers(5, size=99)) <= 99 * np.log2(5)


@pytest.mark.parametrize(
    ("text", "raw", "by_entropy"),
    [
        ("none", 8 * 32, 8 * 32),
        ("qsgd(bucket=4)", 8 * np.log2(3) + 2 * 32, 12 + 2 * 32),
        ("onebit", 8 + 2 * 32, 2 * 2 + 6 * np.log2(4 / 3) + 2 * 32),
    ],
)
def test_ideals_by_hand(text, raw, by_entropy):
    codec, arrays = parse(text), [np.float32([1, 0, 0, -1, 2, 0, -2, 0])]
    rates = codec.ideal_rates(codec.encode(arrays, 0), arrays, 0)
    assert (rates.raw_bits, rates.entropy_bits) == pytest.approx((raw, by_entropy))


@pytest.mark.parametrize(
    ("text", "record", "expected"),
    [
        ("sign", True, (2 + 32, 2 + 32, 0.2)),
        ("none", True, (64, 64, 0)),
        ("budget(bytes=99)", True, (None, None, 0)),
        ("sign", False, (None, None, None)),
    ],
)
def test_a_link_reports_them_when_asked(text, record, expected):
    link, step = link_of(text, record_rates=record), {"w": np.float32([3, -1])}
    federation = Federation({"w": np.zeros(2, np.float32)}, lambda *_: step, 1, link)
    [node] = federation.round().traffic.values()
    assert (node.ideal_raw_bits, node.ideal_entropy_bits, node.distortion) == expected
