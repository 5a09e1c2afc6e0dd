"""Makes the files in `stored/` with a released commit. It runs only in a checkout of that commit.

    git worktree add /tmp/released d4fd53f && cd /tmp/released
    PYTHONPATH=. python CHECKOUT/tests/released/make_d4fd53f.py

Each `d4fd53f-NAME.zip` has a run folder `run/` that was killed after round 3 of 6, and in
`expected/` the rounds and the weights with which that commit ended the same run.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

STORED = Path(__file__).parent / "stored"
COMMON = {
    "model": "tests.own:small",
    "num_server_rounds": 6,
    "local_steps": 2,
    "checkpoint_share": 1,
    "node_evaluation": "none",
    "base_dir": "/",
}
BUDGET = {"uplink": "budget(ratio=10)", "downlink": "budget(ratio=10)"}
ASYNCHRONOUS = {"strategy": "parameter-server", "asynchronous": True, "node_speeds": "1,1,0.3"}
RUNS = {
    "fedavg": {**BUDGET, "active_nodes": 2, "patience": 9},
    "parameter-server": {
        "strategy": "parameter-server",
        "uplink": "lossaware",
        "downlink": "topk(k=50)",
        "server_step": 0.8,
        "delayed_nodes": 1,
        "delay_rounds": 2,
        "optimizer": "adam",
        "optimizer_state": "kept",
    },
    "fedbuff": {**ASYNCHRONOUS, **BUDGET, "buffer_size": 2},
    "delay-compensation": {**ASYNCHRONOUS, "uplink": "qsgd", "delay_compensation": 0.3},
    "consensus": {
        "strategy": "consensus",
        "uplink": "budget(ratio=10)",
        "max_lag": 1,
        "node_speeds": "1,1,0.3",
    },
    "gradient-exchange": {"strategy": "consensus", "gradient_exchange": "two-stage"},
    "local": {"strategy": "local"},
    "centralized": {"strategy": "centralized", "optimizer": "adam"},
}


class Killed(BaseException):
    pass


def half_done_run(name, settings):
    from fl_app.checkpoint import Checkpoint

    from tests.support import run_app, saved_model

    run_app(Path(name, "whole").absolute(), 3, **COMMON | settings)
    save = Checkpoint.save

    def save_until_round_3(checkpoint, number, changed):
        if number > 3:
            raise Killed
        save(checkpoint, number, changed)

    run, expected, whole = (Path(name, part).absolute() for part in ("run", "expected", "whole"))
    with mock.patch.object(Checkpoint, "save", save_until_round_3):
        try:
            run_app(run, 3, **COMMON | settings)
        except Killed:
            shutil.rmtree(run / "models", ignore_errors=True)
    for file in (run / "run.json", run / "checkpoint" / "start.json"):
        file.write_text(file.read_text().replace(str(run), "run"))
    expected.mkdir()
    shutil.copy(whole / "rounds.csv", expected)
    np.savez(expected / "weights.npz", *saved_model(whole).get_weights())
    shutil.rmtree(whole)
    shutil.make_archive(str(STORED / f"d4fd53f-{name}"), "zip", name)


def device_state():
    """A federation, the state of its device 0 after two rounds, and the messages of round 3."""
    from flwr.app import ConfigRecord, Context, Message, RecordDict
    from strategies.compression import frames
    from strategies.compression.broadcast import Broadcast

    from clients.models import get_weights
    from fl_app import client_app
    from fl_app.config import load_config
    from fl_app.deployment import envelope
    from fl_app.deployment.experiment import ServerExperiment
    from simulations.cli import main
    from strategies import records

    rng = np.random.default_rng(0)
    np.savez("toy.npz", x=rng.normal(size=(60, 40)).astype("f4"), y=np.arange(60) % 3)
    place = ["--server", "127.0.0.1", "--nodes", "2", "--insecure", "--out", "device/federation"]
    assert main(["federate", *place, "-c", "dataset=toy.npz"]) == 0
    described = Path("device/federation/server/federation.toml")
    described.write_text(described.read_text().replace(f"{Path.cwd()}/", ""))
    settings = {"model": "tests.own:small", "checkpoint-share": 1.0, "optimizer": "adam"}
    settings |= {"optimizer-state": "kept", "uplink": "topk(k=20)", "downlink": "topk(k=20)"}
    experiment = ServerExperiment(load_config({**settings, "federation": "device/federation"}))
    model = experiment.build_model()
    shared = Broadcast(experiment.link(model, 2), get_weights(model))
    node = {"partition-id": 0, "num-partitions": 2, "device": "device/federation/device0"}
    context = Context(1, 7, node, RecordDict(), settings)
    for number in (1, 2, 3):
        config = RecordDict({"config": ConfigRecord({"server-round": number})})
        frame = shared.frame(number, max(shared.version - 1, 0))
        content = envelope.sealed(frames.with_frame(config, frame), b"released")
        context.run_config = settings | {"checkpoint-share": float(number < 3)}
        reply = client_app.app(Message(content, 7, "train"), context)
        shared.advance(
            {k: w + rng.normal(0, 0.01, w.shape).astype("f4") for k, w in shared.model.items()}
        )
    update = frames.frame_of(envelope.opened(reply.content))
    exchange = {"settings": settings, "message": records.to_bytes(content).hex()}
    Path("device/round3.json").write_text(json.dumps(exchange | {"update": update.hex()}))
    shutil.make_archive(str(STORED / "device-d4fd53f"), "zip", "device")


def frames_and_packets():
    """Frames 1 to 3 and a packet, each of which brings a node from zeros to the stored model."""
    from strategies.compression import Link, frames, parse
    from strategies.compression.broadcast import Broadcast
    from strategies.compression.introduction import Introduction
    from strategies.compression.mirrors import Mirrors
    from strategies.consensus.mixing import Standing
    from strategies.consensus.packets import Kind, Packet

    link = Link(uplink=parse("budget(bytes=80)"), downlink=parse("budget(bytes=80)"), seed=5)
    zeros, rng = {"w": np.zeros((12, 9), "f4"), "b": np.zeros(9, "f4")}, np.random.default_rng(1)
    target = {name: rng.normal(size=array.shape).astype("f4") for name, array in zeros.items()}
    shared, mirrors = Broadcast(link, zeros), Mirrors(link)
    shared.advance(target)
    shared.advance(target)
    mirrors.start(zeros)
    private = frames.frame_of(mirrors.pack(7, 0, target, 1))
    steps, told = shared.catch_up(3, 0), Introduction.of(link, zeros, "arrays").to_bytes()
    found = {
        "format 1": (steps.to_bytes(), shared.model),
        "format 2": (
            frames.DownFrame(**vars(steps) | {"introduction": told}).to_bytes(),
            shared.model,
        ),
        "format 3": (private, mirrors.store.get(7).model),
        "packet": (Packet(Kind.MODEL, Standing(40, 2), steps.to_bytes()).to_bytes(), shared.model),
    }
    listed = {
        name: {"bytes": data.hex(), "model": b"".join(a.tobytes() for a in model.values()).hex()}
        for name, (data, model) in found.items()
    }
    (STORED / "frames-d4fd53f.json").write_text(json.dumps(listed, indent=1) + "\n")


def settings_and_commands():
    from simulations.arguments import make_parser

    from fl_app.config import Config

    [commands] = make_parser()._subparsers._group_actions
    flags = {name: sorted(p._option_string_actions) for name, p in commands.choices.items()}
    found = {"settings": Config().as_run_config(), "commands": flags}
    (STORED / "interface-d4fd53f.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        settings_and_commands()
        frames_and_packets()
        device_state()
        for run_name, run_settings in RUNS.items():
            half_done_run(run_name, run_settings)
