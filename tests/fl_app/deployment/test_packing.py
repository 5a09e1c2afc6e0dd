import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fl_app.grids import envelope, packing
from thinwire_link.common import records

CONTENT = RecordDict(
    {
        "link": ConfigRecord({"f": b"frame", "e": b"", "s": 0.25, "all": [b"a", b"b"]}),
        "metrics": MetricRecord({"n": 3, "correct": [1, 2]}),
        "arrays": records.to_record({"w": np.ones(2), "b": np.arange(3)}),
    }
)


def received(head, body):
    return packing.unpack_reply(head, body, Message(RecordDict(), 5, "train"))


def test_records_and_errors_arrive_as_they_were_sent():
    request = Message(RecordDict(), 5, "train")
    head, body = packing.pack_reply(Message(CONTENT, reply_to=request))
    assert body.startswith(b"frame\x93NUMPY")
    assert b"frame" not in head
    assert received(head, body).content == CONTENT
    error = received(
        *packing.pack_reply(Message(Error(101, "out of step"), reply_to=request))
    ).error
    assert (error.code, error.reason) == (101, "out of step")


@pytest.mark.parametrize("change", [lambda body: body[:-1], lambda body: body + b"x"])
def test_a_body_of_another_length_is_rejected(change):
    head, body = packing.pack("", CONTENT)
    assert received(head, change(body)).error.code == records.REJECTED


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_a_damaged_head_gives_a_reply_or_a_rejection(place, value):
    head, body = packing.pack("", CONTENT)
    (damaged := bytearray(head))[place % len(head)] = value
    reply = received(bytes(damaged), body)
    assert reply.has_content() or reply.error.code == records.REJECTED


def test_an_envelope_is_one_record():
    sealed = envelope.sealed(CONTENT, b"run-key!")
    assert (list(sealed), envelope.key_of(sealed)) == (["link"], b"run-key!")
    assert envelope.opened(sealed) == CONTENT
    assert envelope.key_of(CONTENT) == b""
