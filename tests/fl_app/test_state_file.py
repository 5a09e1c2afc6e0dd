import json
import zipfile

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict

from fl_app.checkpoints import state_file
from strategies.registry import NodeInfo
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.reports import Outcome, Status
from thinwire_link.protocol.feedback import ErrorFeedback


@pytest.fixture
def again(tmp_path):
    def roundtrip(value):
        state_file.write(tmp_path / "state.zip", value)
        with state_file.reading(tmp_path / "state.zip") as found:
            return found

    return roundtrip


@pytest.mark.parametrize(
    "value",
    [
        {1: (2.5, None), "a": [True, "list"], (1, 2): {3, 4}},
        [float("inf"), -0.0, 2**80, 0.1 + 0.2],
        [b"", b"\x00\xff", bytes(range(256))],
        [np.float32(0.1), np.float64(0.1), np.int64(3)],
        Outcome(1, Status.STALE, metrics={"loss": 0.5}),
        NodeInfo(shard=1, nodes=2, examples=3, labels=[1, 2]),
    ],
    ids=repr,
)
def test_values_keep_their_types(again, value):
    assert repr(again(value)) == repr(value)


def test_arrays_keep_every_bit(again):
    arrays = [
        np.array(3, np.int64),
        np.zeros((0, 2), np.float16),
        np.eye(3)[:2].T,
        np.array([np.nan]),
    ]
    for found, given in zip(again(ErrorFeedback(arrays)).residual, arrays, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (
            given.dtype,
            given.shape,
            given.tobytes(),
        )
    assert again(np.array([2**70], object)).tolist() == [2**70]


def test_messages_keep_their_records_in_order(again):
    model = records.to_record({"b": np.ones(2), "a": np.zeros(1)})
    content = RecordDict(
        {"z": ConfigRecord({"k": [b"x"], "e": []}), "m": MetricRecord({"n": 1}), "w": model}
    )
    message = Message(content, 7, "train")
    found, failed = again([message, Message(Error(100, "why"), reply_to=message)])
    assert found.content == content
    assert (list(found.content), list(found.content["w"])) == (["z", "m", "w"], ["b", "a"])
    assert (failed.metadata.src_node_id, failed.error.code, failed.error.reason) == (7, 100, "why")


def test_only_listed_classes_are_written_or_made(again, tmp_path):
    with pytest.raises(TypeError, match="PosixPath"):
        again(tmp_path)
    with zipfile.ZipFile(tmp_path / "forged.zip", "w") as archive:
        archive.writestr("state.json", json.dumps(["Popen", {"args": "true"}]))
    with pytest.raises(InputError, match="Popen"), state_file.reading(tmp_path / "forged.zip"):
        pass


def test_a_changed_or_cut_file_is_refused(tmp_path):
    state_file.write(path := tmp_path / "state.zip", np.arange(1000))
    data = path.read_bytes()
    for damaged in (data[:-30], data[:4000] + b"?" + data[4001:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"state\.zip is damaged"), state_file.reading(path):
            pass
