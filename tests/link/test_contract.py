"""What every built-in codec promises."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Federation, link_of
from tests.link.roundtrip import PINNED, awkward
from thinwire_link import CODECS, PayloadError, parse

every_codec = pytest.mark.parametrize("text", PINNED)


def layout(arrays):
    return [(type(array), array.shape, array.dtype) for array in arrays]


def resealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def test_every_codec_is_covered():
    assert {text.partition("(")[0] for text in PINNED} == set(CODECS) - {
        "auto"
    }  # It writes as budget.


@every_codec
def test_shapes_dtypes_and_integers_survive(text):
    codec, arrays = parse(text), awkward()
    decoded = codec.decode(codec.encode(arrays, 1), [np.ones_like(a) for a in arrays], 1)
    assert layout(decoded) == layout(arrays)
    assert decoded[1] == 2**60 + 1
    assert decoded[-1].tolist() == [True, False]
    assert all(np.array_equal(a, b) for a, b in zip(arrays, awkward(), strict=True))


@every_codec
def test_awkward_weights_survive_fedavg(text):
    initial = {str(place): array for place, array in enumerate(awkward())}

    def train(shard, number, weights):
        step = {"f": 0.125, "i": shard}
        return {
            name: np.asarray(array + step.get(array.dtype.kind, 0), array.dtype)
            for name, array in weights.items()
        }

    federation = Federation(initial, train, 3, link_of(text, text), examples=[1, 1, 6])
    for _ in range(2):
        assert [outcome.status for outcome in federation.round().outcomes] == ["trained"] * 3
    assert layout(federation.weights.values()) == layout(initial.values())
    assert federation.weights["1"] == 2**60 + 1 + 2 * 2  # Each round adds 13/8, rounded to 2.


@every_codec
def test_a_committed_payload_decodes_to_the_same_bits(text):
    decoded = parse(text).decode(bytes.fromhex(PINNED[text]["payload"]), awkward(), 7)
    assert zlib.crc32(b"".join(array.tobytes() for array in decoded)) == PINNED[text]["crc"]


@every_codec
def test_encoding_is_deterministic_and_ignores_memory_order(text, rng):
    matrix = rng.normal(size=(20, 30)).astype(np.float32)
    assert parse(text).encode([matrix], 3) == parse(text).encode([np.asfortranarray(matrix)], 3)


@every_codec
def test_zeros_stay_zeros(text):
    codec, zeros = parse(text), [np.zeros((9, 4), np.float32)]
    assert not codec.decode(codec.encode(zeros, 0), zeros, 0)[0].any()
    assert codec.decode(codec.encode([], 0), [], 0) == []


@every_codec
def test_a_constant_keeps_its_direction(text):
    codec, constant = parse(text), [np.full((30, 20), -0.3, np.float32)]
    sent = codec.decode(codec.encode(constant, 0), constant, 0)[0]
    assert -0.4 < sent.mean() < 0


@every_codec
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("extreme", ["max", "smallest_subnormal"])
@pytest.mark.filterwarnings("error")
def test_huge_and_tiny_values_stay_finite(text, dtype, extreme):
    codec = parse(text)
    pattern = np.tile(np.array([[1, -1, 0.5], [0, 1, 1]], dtype), (9, 7))
    arrays = [pattern * getattr(np.finfo(dtype), extreme)]
    assert np.isfinite(codec.decode(codec.encode(arrays, 0), arrays, 0)[0]).all()


@every_codec
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_is_refused(text, value):
    with pytest.raises(PayloadError, match="array 1 holds NaN or infinity"):
        parse(text).encode([np.ones(2), np.array([1.0, value])], 0)


@every_codec
def test_cut_altered_and_oversized_payloads_are_refused(text):
    codec, like = parse(text), awkward()
    payload = codec.encode(like, 0)
    for place in range(0, len(payload), 7):
        altered = payload[:place] + bytes([payload[place] ^ 16]) + payload[place + 1 :]
        # The low-rank stream has no length field: cut and sealed anew, it may be another payload.
        shortened = [resealed(payload[: min(place, len(payload) - 5)])]
        low_rank = text.startswith(("budget", "lowrank"))
        for damaged in (payload[:place], altered, *([] if low_rank else shortened)):
            with pytest.raises(PayloadError):
                codec.decode(damaged, like, 0)
    with pytest.raises(PayloadError, match="too many"):
        codec.decode(resealed(payload[:-4] + bytes(16)), like, 0)
    with pytest.raises(PayloadError, match="the limit is"):
        codec.decode(payload + bytes(100_000), like, 0)
    with pytest.raises(PayloadError, match="has format 9"):
        codec.decode(resealed(b"\x09" + payload[1:-4]), like, 0)


@every_codec
@pytest.mark.filterwarnings("error")
@given(edits=st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=4))
def test_a_forged_payload_is_refused_or_harmless(text, edits):
    body = bytearray.fromhex(PINNED[text]["payload"])[:-4]
    for place, value in edits:
        body[place % len(body)] = value
    try:
        decoded = parse(text).decode(resealed(bytes(body)), awkward(), 0)
    except PayloadError:
        return
    assert layout(decoded) == layout(awkward())
    assert all(np.isfinite(array).all() for array in decoded)


@pytest.mark.parametrize("name", CODECS)
def test_every_codec_has_an_example_under_its_name(name):
    assert CODECS[name].__doc__.startswith(f"`{name}")
    assert ">>>" in CODECS[name].__doc__
