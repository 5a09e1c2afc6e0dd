"""Two ends of a session, with pieces handed across by the test."""

import random
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinwire.stream.delivery import MAX_WINDOW, Delivery, ProtocolError
from thinwire.stream.session import MAX_HEAD, Session, StreamMessage


def fields(messages):
    return [(m.kind, m.number, m.head, m.body) for m in messages]


def settle(ends):
    """Hand pieces across until there is none. Return each end's messages, and all pieces."""
    found, pieces = ([], []), []
    while new := [(n, piece) for n in (0, 1) if (piece := ends[n].next_piece())]:
        for sender, piece in new:
            found[1 - sender].extend(ends[1 - sender].take(piece))
            pieces.append(piece)
    return found, pieces


@given(st.integers(0, 2**32))
def test_messages_arrive_once_and_in_order_through_cuts_and_cancellations(seed):
    rng, ends = random.Random(seed), (Session(), Session())
    sent, found, wires = ([], []), ([], []), ([], [])
    for number in range(150):
        end, action = rng.randrange(2), rng.random()
        if action < 0.15:
            body = rng.randbytes(rng.choice([0, 1, 500, 4090, 30_000]))
            sent[end].append(StreamMessage(2, number, rng.randbytes(rng.choice([0, 9000])), body))
            ends[end].send(sent[end][-1])
        elif action < 0.2 and sent[end]:
            if ends[end].cancel(message := rng.choice(sent[end][-3:])):
                sent[end].remove(message)
        elif action < 0.25:
            for n in (0, 1):
                wires[n].clear()
                ends[n].delivery.resume(ends[1 - n].delivery.received)
        elif action < 0.65:
            wires[end].extend(filter(None, [ends[end].next_piece()]))
        elif wires[end]:
            found[1 - end].extend(ends[1 - end].take(wires[end].pop(0)))
    for end in (0, 1):
        for piece in wires[end]:
            found[1 - end].extend(ends[1 - end].take(piece))
    rest, _ = settle(ends)
    for end in (0, 1):
        assert fields(found[1 - end] + rest[1 - end]) == fields(sent[end])


def test_a_round_is_one_piece_each_way_and_a_repeated_head_is_not_sent_again():
    ends, head, sizes = (Session(), Session()), random.Random(0).randbytes(200), []
    for number in range(3):
        for end in ends:
            end.send(StreamMessage(2, number, head, bytes(500)))
            [piece] = settle(ends)[1]
            sizes.append(len(piece) - 500)
    assert min(sizes[:2]) > 200
    assert max(sizes[2:]) < 35


def test_after_a_cut_only_what_has_not_arrived_is_sent():
    ours, theirs = Delivery(), Delivery()
    ours.write(data := bytes(range(256)) * 40)
    arrived, _ = theirs.take(ours.next_piece()), ours.next_piece()
    assert (len(arrived), ours.next_piece()) == (4096, None)
    ours.resume(theirs.received)
    assert theirs.take(ours.next_piece()) == data[4096:8192]


@pytest.mark.parametrize(("bytes_a_second", "piece"), [(300, 1024), (1250, 4096), (1e8, 2**20)])
def test_pieces_follow_the_speed_of_the_link(bytes_a_second, piece):
    now = 0.0
    ours, theirs = Delivery(lambda: now), Delivery()
    ours.write(bytes(8 * MAX_WINDOW))
    for _ in range(12):
        size = len(theirs.take(ours.next_piece()))
        now += size / bytes_a_second
        ours.take(theirs.next_piece())
    assert size == piece


def chunk(kind, data, size=None):
    return struct.pack("<?IBI", False, 0, kind, len(data) if size is None else size) + data


def head(text, body=0):
    deflater = zlib.compressobj(9, zlib.DEFLATED, -12)
    data = deflater.compress(struct.pack("<BIQ", 5, 0, body) + text)
    return chunk(0, (data + deflater.flush(zlib.Z_SYNC_FLUSH))[:-4])


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([b"abc"], "too short"),
        ([struct.pack("<?I", False, 1)], "never sent"),
        ([chunk(0, b"", MAX_HEAD + 1)], "too long"),
        ([chunk(1, b"x")], "out of place"),
        ([chunk(9, b"")], "out of place"),
        ([chunk(0, b"\xff\xff")], "cannot be read"),
        ([head(bytes(20 * MAX_HEAD))], "more than 1048576 bytes"),
        ([head(b"", 3), chunk(1, b"", 4)], "too long"),
    ],
    ids=range(8),
)
def test_what_breaks_the_protocol_is_refused(pieces, cause):
    session = Session()
    with pytest.raises(ProtocolError, match=cause):
        [list(session.take(piece)) for piece in pieces]


@given(st.binary(max_size=40))
def test_no_piece_raises_another_error(data):
    try:
        assert len(list(Session().take(chunk(0, data) + data))) <= 2
    except ProtocolError:
        return
