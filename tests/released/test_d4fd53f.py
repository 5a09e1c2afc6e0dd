"""What users stored with the release d4fd53f still opens. `make_d4fd53f.py` made the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, Message, RecordDict

from fl_app import client_app
from fl_app.federation.folders import RUN_KEY
from strategies.consensus.peer.packets import Packet
from tests.released.resuming import resume
from tests.support import saved_model, table
from thinwire_link import CompressionMod, Link, parse, shared_model
from thinwire_link.common import records
from thinwire_link.protocol import frames

STORED = Path(__file__).parent / "stored"
LINKS = ["bytes_up", "bytes_down", "bytes_peer"]


@pytest.mark.parametrize("stored", sorted(STORED.glob("d4fd53f-*.zip")), ids=lambda p: p.stem)
def test_a_half_done_run_ends_as_it_did_under_the_release(stored, tmp_path):
    shutil.unpack_archive(stored, tmp_path)
    run, expected = tmp_path / "run", tmp_path / "expected"
    kept = (run / "rounds.csv").read_bytes()
    resume(run)
    rounds, released = table(run, "rounds"), table(expected, "rounds")
    assert (run / "rounds.csv").read_bytes().startswith(kept)
    assert rounds["round"].tolist() == list(range(7))
    assert not table(run, "nodes")[["lost_state", "resent"]].to_numpy().any()
    # Another processor rounds differently, and a codec may then choose other values.
    assert rounds.loss.tolist() == pytest.approx(released.loss.tolist(), rel=0.02)
    assert rounds[LINKS].to_numpy().sum() == pytest.approx(released[LINKS].to_numpy().sum(), 0.02)
    weights = np.load(expected / "weights.npz").values()
    for ours, theirs in zip(saved_model(run).get_weights(), weights, strict=True):
        assert np.abs(ours - theirs).mean() < 0.005


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*.zip")), ids=lambda p: p.stem)
def test_a_stored_run_of_each_format_is_resumed(stored, tmp_path):
    shutil.unpack_archive(stored, tmp_path)
    kept = table(tmp_path, "rounds")
    resume(tmp_path)
    rounds = table(tmp_path, "rounds")
    assert rounds["round"].tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(rounds.loss[:3], kept.loss)
    assert not table(tmp_path, "nodes")[["lost_state", "resent"]].to_numpy().any()


def test_a_device_goes_on_from_its_saved_state(tmp_path):
    """The frame has only the last step, so the device needs its saved model to follow it."""
    shutil.unpack_archive(STORED / "device-d4fd53f.zip", tmp_path)
    stored = json.loads((tmp_path / "round3.json").read_text())
    node = {"partition-id": 0, "num-partitions": 2, "device": str(tmp_path / "federation/device0")}
    sealed = records.from_bytes(bytes.fromhex(stored["message"]))["tw"]
    node[RUN_KEY] = sealed["k"].hex()
    message = Message(records.from_bytes(sealed["b"]), 7, "train")
    reply = client_app.app(message, Context(1, 7, node, RecordDict(), stored["settings"]))
    like = [np.zeros((40, 3), "f4"), np.zeros(3, "f4")]
    ours, theirs = (
        parse("topk(k=20)").decode(frames.UpFrame.from_bytes(frame).payload, like, 0)[0]
        for frame in (
            frames.frame_of(reply.content),
            bytes.fromhex(stored["update"]),
        )
    )
    assert np.count_nonzero(theirs) > 10
    assert np.allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("name", ["format 1", "format 2", "format 3", "packet"])
def test_a_stored_frame_brings_a_node_to_the_stored_model(name):
    stored = json.loads((STORED / "frames-d4fd53f.json").read_text())[name]
    frame = bytes.fromhex(stored["bytes"])
    frame = Packet.from_bytes(frame).body if name == "packet" else frame
    link = Link(uplink=parse("budget(bytes=80)"), downlink=parse("budget(bytes=80)"), seed=5)
    zeros = {"w": np.zeros((12, 9), "f4"), "b": np.zeros(9, "f4")}
    context = Context(1, 7, {"partition-id": 0}, RecordDict(), {})
    CompressionMod(None if name == "format 2" else link, zeros)(
        Message(frames.with_frame(RecordDict(), frame), 7, "evaluate"),
        context,
        lambda message, _: Message(RecordDict(), reply_to=message),
    )
    assert b"".join(a.tobytes() for a in shared_model(context).values()).hex() == stored["model"]
