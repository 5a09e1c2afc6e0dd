"""A fleet's named models: their versions, each device's choice, and going on from one."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message

import thinwire
from fl_app.federation import replay
from fl_app.federation.device_report import DeviceReport
from fl_app.federation.trail import Trail
from fl_app.run_folder import RunFolder
from fl_app.shelf import SHARED, Shelf
from simulations import analysis
from tests.linear import LINEAR
from thinwire.cli import main
from thinwire.server import models
from thinwire_link.common import records
from thinwire_link.common.errors import InputError

THIN = {"uplink": "budget(ratio=20)", "downlink": "budget(ratio=20)"}


def table(folder, name):
    return RunFolder(folder).rows(name)


def info(lab, out):
    return json.loads((lab.parent / out / "run.json").read_text())


def uses(lab, out):
    return [row["uses"] for row in table(lab.parent / out, "devices")]


def shelf(lab, shard, name="default"):
    return Shelf(lab.folder / f"device{shard}", name)


def in_use(lab, name="default"):
    return [shelf(lab, shard, name).in_use().number for shard in (0, 1)]


@pytest.fixture
def digits(deploy):
    """Two devices that have taken version 1 of a linear model."""
    deploy.federate(2, "--accept-code", "-c", f"model={LINEAR}")

    def run(out, **settings):
        given = {"model": "latest", "num_server_rounds": 3, "learning_rate": 0.05, "local_steps": 4}
        deploy(2, out=out, **given | THIN | settings)
        return table(deploy.parent / out, "nodes")

    run("1")
    deploy.run = run
    return deploy


def test_latest_goes_on_from_the_bits_that_the_devices_hold(digits):
    rows = digits.run("2")
    assert [parcel.files() for parcel in digits.devices.parcels] == [{}, {}]
    assert {row["resent"] for row in rows} == {"0"}
    first, second = (table(digits.parent / out, "rounds") for out in "12")
    assert second[0]["loss"] == first[-1]["loss"]
    assert int(second[1]["bytes_down"]) < 40
    assert (
        info(digits, "2")["version"].items() >= {"name": "default", "number": 2, "base": 1}.items()
    )
    assert uses(digits, "1") == uses(digits, "2") == ["shared"] * 2
    before, after = (table(digits.parent / out, "devices") for out in "12")
    assert [row["previous"] for row in after] == [row["shared"] for row in before]
    kept = (digits.folder / "device0/model.keras").read_bytes()
    assert kept == (shelf(digits, 0).folder(2) / "model.keras").read_bytes()


def test_a_run_folder_stands_for_its_version(digits):
    digits.run("2")
    digits.run("3", model=str(digits.parent / "1"))
    assert info(digits, "3")["version"]["base"] == 1
    assert [parcel.files() for parcel in digits.devices.parcels] == [{}, {}]


def test_a_ruinous_run_is_used_nowhere_and_is_not_gone_on_from(digits):
    before = (digits.folder / "device0/model.keras").read_bytes()
    digits.run("2", learning_rate=0, server_optimizer="none", model=LINEAR, seed=5)
    assert uses(digits, "2") == ["previous"] * 2
    assert (digits.folder / "device0/model.keras").read_bytes() == before
    digits.run("3")
    assert info(digits, "3")["version"]["base"] == 1
    states = [row["status"] for row in models.versions(digits.folder)]
    assert states == ["earlier", "rejected", "latest"]


@pytest.mark.parametrize("missed", [1, 2])
def test_a_device_that_missed_versions_gets_only_their_steps(digits, missed):
    for number in range(missed):
        digits.run(f"away{number}", late=99)
    rows = digits.run("back")
    present, returned = digits.devices.parcels
    assert not present.steps
    assert 0 < len(returned.steps) < missed * (3 * 2600 / 20 + 300)
    assert {row["resent"] for row in rows} == {"0"}
    ours, theirs = (
        replay.read_weights(shelf(digits, n).folder(missed + 2) / SHARED) for n in (0, 1)
    )
    assert records.are_equal(ours, theirs)


def test_a_device_that_lost_its_versions_sits_out_once(digits):
    shutil.rmtree(digits.folder / "device1/models")
    digits.run("2")
    assert "has lost the version" in info(digits, "2")["troubles"]["device 1"]
    rows = digits.run("3")
    assert {(row["status"], row["resent"]) for row in rows} == {("trained", "0")}
    assert len(digits.devices.parcels[1].steps) < 2600


@pytest.mark.parametrize("kind", ["evaluate.final", "query.offer"])
def test_a_run_that_dies_before_its_release_changes_no_model(digits, kind):
    def die(shard, message, reply):
        if message.metadata.message_type == kind and shard == 1:
            raise RuntimeError("power cut")
        return reply

    with pytest.raises(RuntimeError):
        digits.run("2", tamper=die)
    assert in_use(digits) == [1, 1]
    digits.run("3", learning_rate=0)
    assert in_use(digits) == [1, 1]  # Nor does a later release let that version in.


def test_a_device_that_cannot_judge_keeps_its_model_and_is_named(digits):
    def fail(shard, message, reply):
        is_hit = message.metadata.message_type == "query.offer" and shard == 1
        return Message(Error(1, "disk full"), reply_to=message) if is_hit else reply

    digits.run("2", tamper=fail)
    assert in_use(digits) == [2, 1]
    assert info(digits, "2")["troubles"] == {"device 1": "it did not judge the model: disk full"}


def test_rollbacks_go_back_and_forth_among_a_bounded_number_of_versions(digits, capsys):
    for out in "234567":
        digits.run(out, learning_rate=0.03)
    taken = [v.number for v in shelf(digits, 0).versions() if v.is_taken]
    assert taken == [3, 4, 5, 6, 7]

    def rolled_back(*options):
        assert main(["rollback", str(digits.folder), *options]) == 0
        shelf(digits, 0).obey(Trail.read(digits.folder / "server", "default").orders)
        return shelf(digits, 0).in_use().number

    assert rolled_back() == taken[-2]
    assert rolled_back("--to", str(digits.parent / str(taken[-1]))) == taken[-1]
    assert rolled_back("--to", "1") == taken[0]  # It is the oldest that the device still has.
    assert main(["rollback", str(digits.folder)]) == 2
    assert "default has no earlier version" in capsys.readouterr().err
    digits.run("8")
    assert info(digits, "8")["version"]["base"] == 1


def test_a_personal_model_is_used_where_it_wins_and_never_leaves(digits):
    digits.run("2", personal_epochs=3)
    assert uses(digits, "2") == ["personal"] * 2
    sizes = [len(str(reply.content)) for _, m, reply in digits.grid.log if "query.offer" in str(m)]
    assert 0 < max(sizes) < 400
    before = table(digits.parent / "2", "devices")
    digits.run("3")
    after = table(digits.parent / "3", "devices")
    assert [row["previous"] for row in after] == [row["personal"] for row in before]
    assert uses(digits, "3") == ["previous"] * 2


def test_a_secure_run_reports_no_score_and_no_choice(digits):
    digits.run("2", secure_aggregation=True, uplink="none", downlink="none")
    assert (in_use(digits), uses(digits, "2")) == ([2, 2], [])
    assert DeviceReport.of(digits.folder / "device0") == DeviceReport()


def weather(seed, hours, level=10.0, sky=("sun", "rain")):
    rng = np.random.default_rng(seed)
    day = 5 * np.sin(2 * np.pi * np.arange(hours) / 24)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=hours, freq="h"),
            "temp": (level + day + rng.normal(0, 0.2, hours)).round(2),
            "damp": (50 - day + rng.normal(0, 1, hours)).round(1),
            "sky": rng.choice(sky, hours),
        }
    )


@pytest.fixture
def boxes(deploy):
    """Two devices with logs of their own, in a federation for a forecast."""
    weather(9, 200).to_csv(example := deploy.parent / "example.csv", index=False)
    task = ["target=temp", "horizon=3", "window=6", f"dataset={example}"]
    deploy.federate(2, "--own-data", *(word for each in task for word in ("-c", each)))
    deploy.logs = [deploy.folder / f"device{shard}/data.csv" for shard in (0, 1)]
    for shard, log in enumerate(deploy.logs):
        weather(shard, 400).to_csv(log, index=False)

    def run(out, **settings):
        given = {"model": "latest", "num_server_rounds": 3, "local_steps": 10}
        deploy(2, out=out, **given | settings)
        return table(deploy.parent / out, "nodes")

    deploy.run = run
    return deploy


def test_a_device_forecasts_from_its_folder_and_from_an_export(boxes, capsys):
    boxes.run("1")
    device, log = boxes.folder / "device0", boxes.logs[0]
    model = thinwire.load(device)
    answers = model.predict(log)
    expected = thinwire.load(boxes.parent / "1").predict(log).temp
    np.testing.assert_allclose(answers.temp, expected, rtol=1e-6)
    assert (
        main(["export", str(device), "--format", "tflite", "--out", str(boxes.parent / "x")]) == 0
    )
    capsys.readouterr()
    assert main(["predict", str(boxes.parent / "x"), str(log), "--last", "1"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header == "time,forecast_time,temp"
    assert row.startswith("2024-01-17 15:00:00,2024-01-17 18:00:00,")
    assert float(row.split(",")[2]) == pytest.approx(expected.iloc[-1], abs=1e-4)
    boxes.run("2")
    assert not np.allclose(model.predict(log).temp, expected)  # It follows the switch.


def test_a_first_model_that_loses_to_the_last_value_is_not_used(boxes):
    boxes.run("1", learning_rate=30, optimizer="adam")
    assert uses(boxes, "1") == ["baseline"] * 2
    assert not (boxes.folder / "device0/model.keras").exists()
    answers = thinwire.load(boxes.folder / "device0").predict(boxes.logs[0], last=5)
    np.testing.assert_allclose(answers.temp, weather(0, 400).temp[-5:])


def test_a_detector_lives_beside_the_forecaster(boxes):
    boxes.run("1")
    boxes.run("2", name="Detector", task="reconstruction", window=4, ignore="sky")
    for shard, log in enumerate(boxes.logs):
        weather(shard, 500).to_csv(log, index=False)
    boxes.run("3", name="detector")
    assert [parcel.files() for parcel in boxes.devices.parcels] == [{}, {}]
    assert (in_use(boxes), in_use(boxes, "detector")) == ([1, 1], [2, 2])
    with boxes.logs[0].open("a") as log:
        log.write("2024-01-21 20:00:00,90,50,sun\n")
    answers = thinwire.load(boxes.folder / "device0", name="detector").predict(
        boxes.logs[0], last=2
    )
    assert (answers.alarm.tolist(), answers.cause[1]) == ([False, True], "temp")
    with pytest.raises(InputError, match="has no model 'other'; name one of default, detector"):
        thinwire.load(boxes.folder / "device0", name="other")
    with pytest.raises(InputError, match="name: the model default has another task"):
        boxes.run("4", model="auto", horizon=5)
    with pytest.raises(InputError, match="window: a run that goes on from a version cannot"):
        boxes.run("4", window=5)


def test_a_new_category_takes_a_new_example_and_is_judged_against_the_old_model(boxes):
    boxes.run("1")
    sky = ("sun", "rain", "snow")
    weather(9, 200, sky=sky).to_csv(example := boxes.parent / "winter.csv", index=False)
    boxes.run("2", model="auto", dataset=str(example), num_server_rounds=6)
    before, after = (table(boxes.parent / out, "devices") for out in "12")
    scores = [
        [float(row[key]) for row in rows] for rows, key in ((before, "shared"), (after, "previous"))
    ]
    np.testing.assert_allclose(*scores, rtol=1e-5)
    assert in_use(boxes) == [2, 2]
    boxes.run("3")
    assert (
        "sky=snow" in json.loads((boxes.parent / "3/task.json").read_text())["columns"]["features"]
    )


def test_a_devices_trouble_is_its_own(boxes):
    boxes.run("1")
    text = (
        weather(0, 400)
        .assign(temp=lambda log: log.temp + 30 * (log.index > 330))
        .to_csv(index=False)
    )
    boxes.logs[0].write_text(text + "1970-01-01 00:00:00,1,2,sun\n2024-01-17 16:00:00,ERR,50,sun\n")
    boxes.logs[1].write_text("time,temp,damp,sky\n")
    rows = boxes.run("2", history="60")
    assert {(row["node"], row["status"]) for row in rows} == {("0", "trained"), ("1", "offline")}
    assert "data.csv has no rows of data" in info(boxes, "2")["troubles"]["device 1"]
    health = DeviceReport.of(boxes.folder / "device0").health
    assert (health.rows_left_out, health.bad_cells) == (1, 1)


def test_scores_on_the_devices_own_rows_are_not_ranked_with_those_on_the_example(boxes):
    boxes.run("1")
    boxes.run("2")
    boxes.run("3", strategy="local")
    first, second, local = analysis.load(*(boxes.parent / out for out in "123")).runs.group
    assert first == second != local
