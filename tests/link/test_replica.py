from dataclasses import replace

import numpy as np
import pytest

from tests.federations import link_of
from tests.link.test_contract import awkward
from thinwire_link import PayloadError, Replica
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.whole import encode_whole

LINK = link_of(downlink="qsgd(levels=9)")


def history(count, size=400, link=LINK, **options):
    """Return a sender's replicas from version 0, each a step towards a new random model."""
    replicas = [Replica({"w": np.zeros(size, np.float32)})]
    for number in range(1, count + 1):
        target = {"w": np.random.default_rng(number).normal(size=size).astype(np.float32)}
        replicas.append(replicas[-1].approach(link, target, number, **options))
    return replicas


def test_a_receiver_reaches_the_senders_bits_from_any_version_by_the_shortest_frame():
    replicas = history(30)
    sender, kinds = replicas[-1], []
    for receiver in replicas:
        frame = DownFrame.from_bytes(sender.frame(31, receiver.version).to_bytes())
        reached = receiver.follow(LINK, frame)
        assert (reached.version, reached.model["w"].tobytes()) == (30, sender.model["w"].tobytes())
        assert len(frame.to_bytes()) <= sender.uncompressed_size(31, receiver.version)
        kinds.append(len(frame.steps) if frame.whole is None else "whole")
    assert (kinds[0], kinds[-3:]) == ("whole", [2, 1, 0])


def test_repeated_steps_are_skipped():
    replicas = history(3)
    for receiver in replicas[1:]:
        assert receiver.follow(LINK, replicas[3].frame(4, 0)).checksum == replicas[3].checksum


def test_a_frame_that_does_not_lead_to_the_senders_model_is_refused():
    first, second, third = history(2)
    with pytest.raises(PayloadError, match="version 2 cannot be reached from version 0"):
        first.follow(LINK, third.frame(3, 1))
    with pytest.raises(PayloadError, match="version 1 cannot be reached from version 2"):
        third.follow(LINK, second.frame(2, 0))
    with pytest.raises(PayloadError, match="differs"):
        replace(first, version=1).follow(LINK, third.frame(3, 1))


def test_a_private_step_has_its_shards_noise_and_is_sent_however_long():
    first, second = history(1, shard=3)
    frame = second.frame(1, 0, private=True)
    assert first.follow(LINK, frame, shard=3).checksum == second.checksum != history(1)[1].checksum
    assert history(1, size=1)[1].frame(2, 0).whole
    assert history(1, size=1, shard=3)[1].frame(1, 0, private=True).steps


def test_the_whole_size_is_the_length_of_the_uncompressed_payload():
    model = {str(place): array for place, array in enumerate(awkward())}
    assert Replica(model).whole_size == len(encode_whole(model))


def test_a_model_that_is_not_finite_is_never_published():
    with pytest.raises(PayloadError, match="array w holds NaN"):
        history(0)[0].jump({"w": np.full(400, np.nan, np.float32)})
