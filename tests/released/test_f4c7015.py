"""What users stored with the release f4c7015 still opens. `make_f4c7015.py` made the files."""

import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, Message, MetricRecord, RecordDict

from fl_app.client.privacy_budget import read_ledger
from fl_app.federation.folders import DeviceFolder
from fl_app.grids import packing
from simulations.analysis import load
from tests.released.resuming import answers, resume, sampled_weights
from tests.support import table
from thinwire.cli import main
from thinwire.device.allowance import Allowance
from thinwire.device.checks import check
from thinwire.stream import handshake
from thinwire.stream.session import Kind, Session
from thinwire_link import CompressionMod, Link, Replica, shared_model
from thinwire_link.common import records
from thinwire_link.protocol import frames

STORED = Path(__file__).parent / "stored"
WIRE = json.loads((STORED / "wire-f4c7015.json").read_text())
LINKS = ["bytes_up", "bytes_down", "bytes_peer"]
ON_DIGITS = [
    "private",
    "secure",
    "server-optimizer",
    "batch-norm",
    "frozen",
    "catching-up",
    "asynchronous",
    "consensus",
]
ON_DATA = ["forecast", "forecast-sgd", "dated-classes", "reconstruction", "regression", "own-data"]


def unpack(name, folder):
    with tarfile.open(STORED / f"f4c7015-{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def resumed_rounds(run, resent=0):
    """Resume a run. Return its rounds and the release's, once nothing is found to be lost."""
    kept = table(run, "rounds")
    resume(run)
    rounds, released = table(run, "rounds"), table(run.parent / "expected" / run.name, "rounds")
    pd.testing.assert_frame_equal(rounds[kept.columns][: len(kept)], kept, check_dtype=False)
    assert len(kept) < len(rounds) == len(released)
    assert not table(run, "nodes").lost_state.any()
    assert table(run, "nodes").resent.sum() <= resent
    assert rounds.nodes_trained.tolist() == released.nodes_trained.tolist()
    return rounds, released


def assert_ends_as_released(run, tolerance, more_bytes=0.02, resent=0):
    """Another processor rounds differently, and a codec may then choose other values."""
    rounds, released = resumed_rounds(run, resent)
    for column in ("loss", "validation_loss", "epsilon"):
        np.testing.assert_allclose(rounds[column], released[column], rtol=tolerance)
    assert 0.98 < rounds[LINKS].to_numpy().sum() / released[LINKS].to_numpy().sum() < 1 + more_bytes
    weights = np.load(run.parent / "expected" / run.name / "weights.npy")
    assert np.abs(sampled_weights(run) - weights).mean() < tolerance / 4


def assert_answers(run, name, tolerance):
    """A later release may add columns."""
    released = pd.read_csv(run.parent / "expected" / run.name / f"{name}.csv", index_col=0)
    ours = answers(run)[released.columns]
    options = {"check_dtype": False, "check_index_type": False, "check_names": False}
    pd.testing.assert_frame_equal(ours, released, rtol=tolerance, **options)


@pytest.mark.parametrize("name", ON_DIGITS)
def test_a_half_done_run_ends_as_it_did_under_the_release(name, tmp_path):
    assert_ends_as_released(unpack(name, tmp_path) / "run", 0.02)


@pytest.mark.parametrize("name", ON_DATA)
def test_a_run_on_a_users_data_predicts_and_ends_as_it_did(name, tmp_path):
    run = unpack(name, tmp_path) / "run"
    assert_answers(run, "before", 1e-4)
    assert_ends_as_released(run, 0.002)
    assert_answers(run, "after", 0.002)


@pytest.mark.parametrize(
    ("name", "more_bytes", "resent"),
    [("run", 0.15, 0), ("asynchronous", 1.2, 1), ("consensus", 0.1, 0)],
)
def test_a_half_done_run_on_devices_ends_as_it_did(name, more_bytes, resent, tmp_path):
    """Today's encoder fills more of so small a budget.

    One asynchronous device has taken a step that the server lost. The server now codes that step
    otherwise, so the device gets the whole model once.
    """
    assert_ends_as_released(unpack("federation", tmp_path) / name, 0.02, more_bytes, resent)


def test_a_private_run_on_devices_goes_on_from_their_ledgers(tmp_path):
    """Its noise is new at each try. The devices had paid for a round that the server lost."""
    unpack("federation", tmp_path)
    [before] = read_ledger(tmp_path / "lab/device0").all_steps
    rounds, released = resumed_rounds(tmp_path / "private")
    [after] = read_ledger(tmp_path / "lab/device0").all_steps
    assert (before.count, after.count, after.noise) == (8, 12, before.noise)
    np.testing.assert_allclose(rounds.epsilon, released.epsilon, rtol=1e-3)


def test_a_stored_ledger_keeps_its_total_and_a_stored_simulation_is_called_one(tmp_path):
    """The release gives that ledger ε = 2.47."""
    device = unpack("federation", tmp_path) / "lab/device0"
    assert "ε=2.47 spent" in check(DeviceFolder(device)).privacy
    run = unpack("private", tmp_path) / "run"
    rounds = load(run).rounds
    assert rounds.simulated_epsilon.tolist() == table(run, "rounds").epsilon.tolist()


def test_a_federation_keeps_its_settings_usage_and_activity(tmp_path, capsys):
    lab = unpack("federation", tmp_path) / "lab"
    checked = check(DeviceFolder(lab / "device0"))
    assert (checked.limit, checked.runs_code, checked.identity.keep_alive) == (50e6, True, 300)
    assert check(DeviceFolder(lab / "device1")).runs_code
    assert checked.data.startswith("80 samples of 3 classes")
    assert Allowance(lab / "device0/state/usage.json", 0, lambda: "2026-03").used == 123_456
    assert main(["status", str(lab), "--json"]) == 0
    seen = [(row["round"], row["last_seen"]) for row in json.loads(capsys.readouterr().out)]
    assert seen == [(3, "2026-03-08T20:00:00+00:00"), (None, None)]


def message_of(text, kind):
    return Message(records.from_bytes(bytes.fromhex(text)), 7, kind)


def silent(message, context):
    return Message(RecordDict(), reply_to=message)


def test_an_apps_frames_bring_a_node_to_the_stored_models():
    """The first has format 4. The steps have payloads of formats 4, 5 and 6."""
    mod, context = CompressionMod(), Context(1, 7, {"partition-id": 0}, RecordDict(), {})
    reply = mod(message_of(WIRE["app"]["probe"], "train"), context, silent)
    assert frames.frame_of(reply.content) == b""
    for stored in WIRE["app"]["rounds"]:
        mod(message_of(stored["sent"], "evaluate"), context, silent)
        assert Replica(shared_model(context)).checksum == stored["model"]


def test_a_model_without_its_frozen_arrays_is_read():
    """Its payload has format 3."""
    first = {"base": np.arange(6, dtype="f4"), "head": np.zeros(3, "f4")}
    mod = CompressionMod(Link(exact=frozenset({"base"}), frozen=frozenset({"base"})), first)
    context = Context(1, 7, {}, RecordDict(), {})
    content = frames.with_frame(RecordDict(), bytes.fromhex(WIRE["frozen"]))
    mod(Message(content, 7, "evaluate"), context, silent)
    assert [a.tolist() for a in shared_model(context).values()] == [[0, 1, 2, 3, 4, 5], [1, 2, 3]]


def test_a_node_with_the_same_secrets_answers_a_secure_sum_as_it_did(monkeypatch):
    """Only the shares of its own secrets are drawn anew."""

    def train(message, context):
        arrays = records.to_record({"w": np.arange(12, dtype="f4").reshape(3, 4) / 8})
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})})
        return Message(content, reply_to=message)

    monkeypatch.setattr("secrets.token_bytes", random.Random(0).randbytes)
    mod = CompressionMod(Link(secure=True), {"w": np.zeros((3, 4), "f4")})
    context = Context(1, 7, {"partition-id": 0}, RecordDict(), {})
    replies = [mod(message_of(stage["sent"], "train"), context, train) for stage in WIRE["secure"]]
    keys, boxes, masked, shares = (frames.frame_of(reply.content) for reply in replies)
    released = [bytes.fromhex(stage["reply"]) for stage in WIRE["secure"]]
    assert (keys, len(boxes), masked) == (released[0], len(released[1]), released[2])
    assert sum(shares[n : n + 16] == released[3][n : n + 16] for n in (0, 16, 32)) == 2


def test_the_device_link_is_read():
    stored = WIRE["device link"]
    hello = handshake.Hello.model_validate_json(stored["hello"])
    welcome = handshake.Welcome.model_validate_json(stored["welcome"])
    assert (hello.federation, hello.shard, hello.received, hello.used) == ("abc", 3, 9, 7)
    assert (welcome.session, welcome.received, welcome.removed) == ("s", 4, [1])
    session = Session()
    for number, piece in enumerate(stored["pieces"], 1):
        [message] = session.take(bytes.fromhex(piece))
        label, content = packing.unpack(message.head, message.body)
        assert (message.kind, message.number, label) == (Kind.REQUEST, number, "train")
        assert content["config"]["server-round"] == number
        assert frames.frame_of(content) == bytes([number]) * 20
