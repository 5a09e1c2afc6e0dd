"""Stored state of format 1 that no fixture of `tests/released` has."""

import json
import zipfile

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fl_app.checkpoints import state_file
from strategies.consensus.messages import Report
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.protocol.store import NodeStore


def read_as(number, state, path):
    """Write a state, and read it as if it had that format."""
    state_file.write(path, state)
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name != "format"}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (files | ({"format": json.dumps(number)} if number > 1 else {})).items():
            archive.writestr(name, data)
    with state_file.reading(path) as found:
        return RecordDict(found)


def test_a_device_keeps_its_reports_of_a_direct_consensus(tmp_path):
    old = {"metrics": MetricRecord({"num-examples": 5}), "account": ConfigRecord({"absent": [2]})}
    state = {"reports": ConfigRecord({"7": records.to_bytes(RecordDict(old))})}
    report = Report.of(records.from_bytes(read_as(1, state, tmp_path / "a.zip")["reports"]["7"]))
    assert (report.absent, report.metrics) == ([2], {"num-examples": 5})


def test_a_node_keeps_a_damper_that_is_at_work(tmp_path):
    state = {
        "link.numbers": MetricRecord({"version": 4, "gain": 0.5, "watched": 1, "weight": 0.25}),
        "link.bytes": ConfigRecord({"memory": b"m", "introduction": b"hi"}),
        "link.last": records.to_record({"0": np.ones(2)}),
    }
    store = NodeStore(read_as(1, state, tmp_path / "a.zip"), "link.")
    feedback, replica = store.feedback(), store.replica("model", {})
    assert (feedback.weight, feedback.damper.gain, feedback.damper.watched) == (0.25, 0.5, 1)
    assert feedback.damper.last[0].tolist() == [1, 1]
    assert (replica.version, replica.memory, store.notes("handshake")) == (4, b"m", {"data": b"hi"})


def test_a_later_format_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"a\.zip has format 3, from a later thinwire"):
        read_as(3, {}, tmp_path / "a.zip")
