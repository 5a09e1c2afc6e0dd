"""Makes the files `stored/*f4c7015*` with that released commit. It runs only in a checkout of it.

    git worktree add /tmp/released f4c7015 && cd /tmp/released
    PYTHONPATH=. python CHECKOUT/tests/released/make_f4c7015.py [NAME ...]

Each `f4c7015-NAME.tar.xz` has run folders that were killed halfway, and their made-up data or
their federation. For a run folder RUN, `expected/RUN/` has what the release made of it:

    rounds.csv      after a resume
    weights.npy     a sample of the weights after a resume
    before.csv      `predict` of `new.csv` or `new.npy`, with the model as stored
    after.csv       the same after a resume
"""

import contextlib
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

STORED = Path(__file__).absolute().parent / "stored"
COMMON = {"num_server_rounds": 6, "local_steps": 2, "checkpoint_share": 1}
SMALL = {"model": "tests.own:small", "node_evaluation": "none"}
BUDGET = {"uplink": "budget(ratio=10)", "downlink": "budget(ratio=10)"}
SUMMABLE = {"uplink": "summable(ratio=10)", "downlink": "summable(ratio=10)"}
ASYNCHRONOUS = {"strategy": "parameter-server", "asynchronous": True}
SPEEDS = {"node_speeds": "1,1,0.3"}
ON_DIGITS = {
    "private": {"privacy": "dp-sgd(epsilon=3)", "learning_rate": 0.5},
    "secure": {**SUMMABLE, "secure_aggregation": True},
    "server-optimizer": {**BUDGET, "server_optimizer": "adam"},
    "batch-norm": {**BUDGET, "model": "tests.own:small(batch_norm=true)"},
    "frozen": {**BUDGET, "model": "tests.own:partly_frozen"},
    "catching-up": {**BUDGET, "active_nodes": 1, "num_server_rounds": 12},
    "asynchronous": {**ASYNCHRONOUS, **SPEEDS, **BUDGET, "buffer_size": 2, "num_server_rounds": 12},
    "consensus": {**SPEEDS, "strategy": "consensus", "uplink": "budget(ratio=10)", "max_lag": 1},
}
FORECAST = {"dataset": "logs", "target": "temperature", "window": 6, "horizon": 2, "stride": 2}
ON_DATA = {
    "forecast": {
        **FORECAST,
        "optimizer": "adam",
        "patience": 9,
        # The checkpoint's copies of this large model then differ in few bytes, and pack well.
        "downlink": "topk(fraction=0.01)",
        "error_feedback": "off",
    },
    "forecast-sgd": {**FORECAST, "model": "table-mlp"},
    "dated-classes": {"dataset": "visits.csv", "target": "outcome"},
    "reconstruction": {
        "dataset": "logs",
        "task": "reconstruction",
        "partition": "files",
        "window": 4,
        "optimizer": "adam",
    },
    "regression": {"dataset": "arrays.npz"},
}


class Killed(BaseException):
    pass


def sensor_log(seed, rows=160):
    """Hourly rows with a category, empty cells, a code for no reading, and a rising counter."""
    rng = np.random.default_rng(seed)
    phase = np.arange(rows) / 4 + rng.uniform(0, 6)
    log = pd.DataFrame(
        {
            "time": pd.date_range("2024-03-01", periods=rows, freq="h"),
            "temperature": 20 + 5 * np.sin(phase) + rng.normal(0, 0.2, rows),
            "pressure": 1000 + 30 * np.cos(phase) + rng.normal(0, 1, rows),
            "energy": 5000 + np.cumsum(rng.uniform(1, 3, rows)),
            "mode": rng.choice(["heat", "cool", "idle"], rows),
        }
    )
    log.loc[[11, 30], "pressure"] = np.nan
    log.loc[17, "temperature"] = np.nan
    log.loc[23, "pressure"] = -999
    return log.round({"temperature": 2, "pressure": 1, "energy": 1})


def visits(seed, rows=200):
    """Independent rows that have a date."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 80, rows), rng.uniform(0, 5, rows).round(2)
    return pd.DataFrame(
        {
            "date": pd.date_range("2023-01-01", periods=rows, freq="D"),
            "age": age,
            "dose": dose,
            "site": rng.choice(["north", "south"], rows),
            "outcome": np.where(dose * 20 > age, "better", "same"),
        }
    )


def write_data(name):
    """Write a data set, and new samples of its kind."""
    if name == "logs":
        Path(name).mkdir()
        for device in range(2):
            sensor_log(device).to_csv(f"logs/device{device}.csv", index=False)
        sensor_log(7, 40).to_csv("new.csv", index=False)
    elif name == "visits.csv":
        visits(0).to_csv(name, index=False)
        visits(1, 20).drop(columns="outcome").to_csv("new.csv", index=False)
    else:
        x = np.random.default_rng(0).normal(size=(220, 5)).astype("f4")
        np.savez(name, x=x[:200], y=50 + 10 * x[:200, 0] - 4 * x[:200, 1])
        np.save("new.npy", x[200:])


@contextlib.contextmanager
def killed_after(last):
    from fl_app.checkpoints.checkpoint import Checkpoint

    save = Checkpoint.save

    def save_until(checkpoint, number, changed):
        if number > last:
            raise Killed
        save(checkpoint, number, changed)

    with mock.patch.object(Checkpoint, "save", save_until), contextlib.suppress(Killed):
        yield


def simulated(nodes, settings):
    from tests.support import run_app

    settings = COMMON | settings
    if "dataset" in settings:
        write_data(settings["dataset"])
    with killed_after(settings["num_server_rounds"] // 2):
        run_app(Path("run").absolute(), nodes, **settings)
    shutil.rmtree("run/models", ignore_errors=True)


def federation():
    """Two devices with keys, a ledger and a month's usage, and four runs on them."""
    from tests.fl_app.deployment.devices import Lab
    from thinwire.deployment import allowance, member, status

    x = np.random.default_rng(0).normal(size=(200, 40)).astype("f4")
    np.savez("toy.npz", x=x, y=x[:, :3].argmax(axis=1))
    lab = Lab(Path.cwd())
    lab.federate(2, "-c", "dataset=toy.npz")
    Path("toy.npz").unlink()
    coded = {"uplink": "budget(ratio=4)", "downlink": "budget(ratio=4)"}
    runs = {
        "run": {**coded, "optimizer": "adam", "optimizer_state": "kept"},
        "asynchronous": {**coded, **ASYNCHRONOUS, "arrival_order": "virtual"},
        "consensus": {"strategy": "consensus", "uplink": "budget(ratio=4)"},
        "private": {"privacy": "dp-sgd(epsilon=3)"},
    }
    for name, settings in runs.items():
        with killed_after(3):
            lab(2, out=name, **COMMON | settings)
        shutil.rmtree(f"{name}/models", ignore_errors=True)
    with Path("lab/device0/device.toml").open("a") as file:
        file.write("monthly-megabytes = 50\nkeep-alive = 300\naccept-code = true\n")
    usage = allowance.Allowance(Path("lab/device0/state/usage.json"), 0, lambda: "2026-03")
    usage.charge(123_456)
    usage.save()
    seen = member.Activity(last_seen=1_773_000_000.0, round=3, month="2026-03", bytes=123_456)
    status.write_activity(Path("lab/server"), {0: seen})


def own_data_federation():
    """Two devices that bring their own logs, and a forecast on them."""
    from tests.fl_app.deployment.devices import Lab

    sensor_log(5).to_csv("example.csv", index=False)
    sensor_log(7, 40).to_csv("new.csv", index=False)
    pairs = (f"{key}={value}" for key, value in (FORECAST | {"dataset": "example.csv"}).items())
    lab = Lab(Path.cwd())
    lab.federate(2, "--own-data", "--insecure", *(part for pair in pairs for part in ("-c", pair)))
    for device in range(2):
        sensor_log(device).to_csv(f"lab/device{device}/data.csv", index=False)
    with killed_after(3):
        lab(2, **COMMON, model="table-mlp", optimizer="adam")


def remove_paths():
    """Make the paths in the stored settings relative to the working directory."""
    here = str(Path.cwd())
    for path in [*Path().rglob("*.json"), *Path().rglob("*.toml")]:
        path.write_text(path.read_text().replace(f"{here}/", "").replace(here, "."))
    for path in Path().rglob("*"):
        assert path.is_dir() or here.encode() not in path.read_bytes(), path


def write_expected(name):
    from resuming import answers, resume, sampled_weights

    expected = Path("expected", name)
    expected.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(shutil.copytree(".", Path(scratch, "copy")), name)
        predicts = any(Path().glob("new.*"))
        if predicts:
            answers(run).to_csv(expected / "before.csv")
        resume(run)
        if predicts:
            answers(run).to_csv(expected / "after.csv")
        shutil.copy(run / "rounds.csv", expected)
        np.save(expected / "weights.npy", sampled_weights(run))


def store(name, make):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make()
        remove_paths()
        for info in sorted(Path().glob("*/run.json")):
            write_expected(info.parent.name)
        with tarfile.open(STORED / f"f4c7015-{name}.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


def conversation(grid):
    """Return what a grid sent to shard 0, and the frames of its replies."""
    from thinwire_link.common import records
    from thinwire_link.protocol import frames

    return [
        {"sent": records.to_bytes(sent.content).hex(), "reply": frames.frame_of(got.content).hex()}
        for shard, sent, got in grid.log
        if shard == 0
    ]


def app_frames():
    """An app's messages: frames of format 4, and steps with payloads of formats 4, 5 and 6."""
    from flwr.app import Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp.strategy import FedAvg
    from tests.support import LocalGrid
    from thinwire_link import Compressed, CompressionMod, shared_model
    from thinwire_link.common import records
    from thinwire_link.protocol.channel import checksum

    rng = np.random.default_rng(0)
    tied = rng.normal(size=(6, 5)).astype("f4")
    first = {
        "embedding": np.zeros((1100, 4), "f4"),
        "dense": rng.normal(size=(32, 32)).astype("f4"),
        "input": tied,
        "output": tied,
        "norm.running_mean": np.zeros(64, "f4"),
        "norm.running_var": np.ones(64, "f4"),
    }
    app, checksums = ClientApp(mods=[CompressionMod()]), []

    @app.train()
    def train(message, context):
        if context.node_config["partition-id"] == 0:
            checksums.append(checksum(shared_model(context)))
        model = records.from_record(message.content["arrays"])
        model["embedding"][[3, 500, 1050]] += rng.normal(size=(3, 4))
        for name in ("dense", "input", "norm.running_mean", "norm.running_var"):
            model[name] += rng.uniform(0, 0.3, model[name].shape)
        model["output"] = model["input"]
        content = {"arrays": records.to_record(model), "m": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    grid = LocalGrid(app, 2)
    strategy = Compressed(FedAvg(fraction_evaluate=0), "budget(bytes=500)")
    strategy.start(grid, records.to_record(first), num_rounds=3)
    probe, *rounds = conversation(grid)
    for entry, crc in zip(rounds, checksums, strict=True):
        entry["model"] = crc
    step = strategy.broadcast.steps[-1]
    assert step[2 + (step[1] > 127)] == 6
    assert bytes([5, 1, 3, 2, 4]) in step  # Array 3 is tied to array 2; format 4 follows.
    return {"probe": probe["sent"], "rounds": rounds}


def frozen_frame():
    """A frame whose payload has format 3."""
    from thinwire_link import Replica

    first = {"base": np.arange(6, dtype="f4"), "head": np.zeros(3, "f4")}
    replica = Replica(first).jump(first | {"head": np.array([1, 2, 3], "f4")})
    frame = replica.frame(2, 0, frozen={"base"})
    assert frame.whole[0] == 3
    return frame.to_bytes().hex()


def secure_stages():
    """The four stages of a secure sum over three nodes, whose secrets follow from their shards."""
    from tests.federations import Federation
    from strategies import QuantizedFedAvg
    from thinwire_link import Link

    class Secure(Federation):
        def _strategy(self, registry, link):
            return QuantizedFedAvg(registry, link=link)

    def train(shard, number, model):
        return {"w": model["w"] + np.arange(12, dtype="f4").reshape(3, 4) / 8 + shard}

    nodes = Secure({"w": np.zeros((3, 4), "f4")}, train, 3, Link(secure=True), examples=[5, 5, 5])
    app = nodes.grid.app

    def with_known_secrets(message, context):
        known = random.Random(context.node_config["partition-id"]).randbytes
        with mock.patch("secrets.token_bytes", known):
            return app(message, context)

    nodes.grid.app = with_known_secrets
    nodes.round()
    nodes.grid.log = [entry for entry in nodes.grid.log if "link" in entry[1].content]
    return conversation(nodes.grid)


def device_link():
    """The opening of a connection, and the pieces of a session with two requests."""
    from flwr.app import ConfigRecord, RecordDict
    from fl_app.deployment import packing
    from thinwire.deployment.stream import handshake, session

    hello = handshake.Hello(format=1, federation="abc", shard=3, session="s", received=9, used=7)
    welcome = handshake.Welcome(keep_alive=150.0, session="s", received=4, removed=[1])
    end, pieces = session.Session(), []
    for number in (1, 2):
        content = {"config": {"server-round": number}, "link": {"f": bytes([number]) * 20}}
        records = RecordDict({name: ConfigRecord(values) for name, values in content.items()})
        request = packing.pack("train", records)
        end.send(session.StreamMessage(session.Kind.REQUEST, number, *request))
        pieces.append(end.next_piece().hex())
    opening = {"hello": handshake.as_bytes(hello), "welcome": handshake.as_bytes(welcome)}
    return {name: data.decode() for name, data in opening.items()} | {"pieces": pieces}


def wire():
    found = {
        "app": app_frames(),
        "frozen": frozen_frame(),
        "secure": secure_stages(),
        "device link": device_link(),
    }
    (STORED / "wire-f4c7015.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    from functools import partial

    from thinwire_link.common.flower_internals import act_as_server

    act_as_server(run_id=1)
    makers = {name: partial(simulated, 3, SMALL | given) for name, given in ON_DIGITS.items()}
    makers |= {name: partial(simulated, 2, given) for name, given in ON_DATA.items()}
    makers |= {"federation": federation, "own-data": own_data_federation}
    for wanted in sys.argv[1:] or ["wire", *makers]:
        if wanted == "wire":
            wire()
        else:
            store(wanted, makers[wanted])
