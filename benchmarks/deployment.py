"""Real servers and devices in network namespaces, with TLS and node authentication. Needs root.

    python -m benchmarks.deployment methods mnist --out runs/methods

The task is the MNIST reference task on three devices, or for `speed` that of `benchmarks.speed`.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import speed as simulated_speed
from benchmarks.common import EXPERIMENTS, print_table, simulate
from benchmarks.testbed import SERVER, THINWIRE, Testbed, until
from benchmarks.turns import take_turns
from clients.shards.index_files import write_shards
from fl_app.run_folder import RunFolder
from simulations import settings
from simulations.engines import bundle

NODES = 3
CODEC = "budget(ratio=1000)"
COMPRESSED = {"uplink": CODEC, "downlink": CODEC}
DIRECT = {"strategy": "consensus", "uplink": "budget(ratio=200)"}
WARM_UP = 2
IDLE_SECONDS = 60
Rows = list[dict[str, Any]]


def task(dataset: str, rounds: int) -> dict[str, Any]:
    """Return the settings of the task."""
    given = settings.read_file(EXPERIMENTS / "reference-mnist.toml")
    return given | {
        "dataset": dataset,
        "nodes": NODES,
        "num-server-rounds": rounds,
        "node-evaluation": "none",
    }


def _same_weights(first: Path, second: Path) -> bool:
    from clients.backend import keras

    def weights(run: Path) -> list[bytes]:
        files = [run / "model.keras", *sorted(run.glob("models/*.keras"))]
        return [a.tobytes() for file in files for a in keras.saving.load_model(file).get_weights()]

    return weights(first) == weights(second)


def methods(dataset: str, out: Path) -> Rows:
    """Each strategy on devices, beside its simulation."""
    asynchronous = {"strategy": "parameter-server", "asynchronous": True, "num-server-rounds": 30}
    variants = {"fedavg": COMPRESSED, "asynchronous": asynchronous | COMPRESSED, "direct": DIRECT}
    rows, common = [], task(dataset, 10)
    with Testbed.made(out, NODES, common | {"strategy": "consensus"}) as bed:
        bed.start()
        runs = {name: bed.run(name, {"strategy": "fedavg"} | how) for name, how in variants.items()}
    for name, deployed in runs.items():
        simulated = simulate(twin := out / f"{name}-simulated", common | variants[name])
        rows.append(
            {
                "run": name,
                "accuracy %": f"{100 * deployed.accuracy.iloc[-1]:.2f}",
                "simulated": f"{100 * simulated.accuracy.iloc[-1]:.2f}",
                "same weights": _same_weights(out / name, twin),
            }
        )
    return rows


def _counted(bed: Testbed, name: str, start: Callable[[], Any], last: int) -> dict[str, float]:
    """Return a run's bytes: on the interfaces in all, and for one device in a later round."""
    marks, process = [bed.counters(*bed.devices)], start()
    for number in (WARM_UP, last):
        until(lambda number=number: bed.rounds_done(name) >= number)
        marks.append(bed.counters(*bed.devices))
    until(lambda: RunFolder(bed.folder / name).info()["status"] != "running")
    process.wait()
    rounds, turns = pd.read_csv(bed.folder / name / "rounds.csv"), NODES * (last - WARM_UP)
    later, wire = rounds[WARM_UP + 1 : last + 1], (marks[2] - marks[1]) / turns
    return {
        "payload": later[["bytes_up", "bytes_down"]].to_numpy().sum() / turns,
        "messages": (later.message_bytes + later.eval_bytes).sum() / turns,
        "frames": wire.packets,
        "interface": wire.bytes,
        "whole run": (bed.counters(*bed.devices) - marks[0]).bytes / NODES,
    }


def _stock_run(bed: Testbed, name: str, overrides: dict[str, Any]) -> Any:
    given = {"federation": str(bed.federation), "output-dir": str(bed.folder / name), **overrides}
    bundle.write_app(
        app := bed.folder / f"{name}-app", settings.gather(None, given, None)[0].as_run_config()
    )
    return bed.flwr_run(app)


def traffic(dataset: str, out: Path) -> Rows:
    """The devices' interface counters, beside our own counts. They include Ethernet headers."""
    found = {}
    with Testbed.made(out, NODES, task(dataset, 60) | {"evaluate-every": 0}) as bed:
        bed.start()
        until(lambda: all("Waiting for runs" in bed.log(host) for host in bed.devices))
        for name, how in (("none", {}), ("budget", COMPRESSED)):
            found[name] = _counted(bed, name, lambda n=name, h=how: bed.submit(n, h), 59)
        for name, codec in (("direct-none", "none"), ("direct-budget", DIRECT["uplink"])):
            found[name] = _counted_direct(bed, name, DIRECT | {"uplink": codec})
        before = bed.counters(*bed.devices)
        time.sleep(IDLE_SECONDS)
        idle = (bed.counters(*bed.devices) - before).bytes / NODES
        bed.stop_all()
        bed.start_stock()
        short = COMPRESSED | {"num-server-rounds": 6}
        found["stock-budget"] = _counted(bed, "stock", lambda: _stock_run(bed, "stock", short), 5)
        before = bed.counters(*bed.devices)
        time.sleep(IDLE_SECONDS)
        stock_idle = (bed.counters(*bed.devices) - before).bytes / NODES
    print(f"Idle for {IDLE_SECONDS} s: {idle:,.0f} bytes; with stock Flower {stock_idle:,.0f}.")
    return [
        {"run": name, **{k: f"{v:,.0f}" for k, v in row.items()}} for name, row in found.items()
    ]


def _counted_direct(bed: Testbed, name: str, how: dict[str, Any]) -> dict[str, float]:
    """Devices run ahead of the server's rounds, so these are means over the whole run."""
    before, server_before = bed.counters(*bed.devices), bed.counters(SERVER)
    rounds = bed.run(name, how)
    total, turns = bed.counters(*bed.devices) - before, NODES * (len(rounds) - 1)
    between = total - (bed.counters(SERVER) - server_before)
    return {  # A device's interface has what it sends and what it receives.
        "payload": 2 * rounds.bytes_peer.sum() / turns,
        "messages": 2 * rounds.message_bytes.sum() / turns,
        "frames": between.packets / turns,
        "interface": between.bytes / turns,
        "whole run": total.bytes / NODES,
    }


def thin_link(dataset: str, out: Path) -> Rows:
    """A round's real time, with each device's link held to 1 Mbit/s each way."""
    with Testbed.made(out, NODES, task(dataset, WARM_UP + 4)) as bed:
        bed.throttle("1mbit")
        bed.start()
        seconds = {
            name: bed.run(name, how).seconds[WARM_UP + 1 :].median()
            for name, how in (("none", {}), ("budget", COMPRESSED))
        }
    return [
        {"both ways": name, "median s": f"{s:.2f}", "× faster": f"{seconds['none'] / s:.1f}"}
        for name, s in seconds.items()
    ]


def speed(dataset: str, out: Path) -> Rows:
    """A round of two devices, which have a core each."""
    nodes, rounds = 2, 6
    parts = np.arange(nodes * simulated_speed.IMAGES).reshape(nodes, -1)
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(
            shards := Path(scratch, "shards"), parts, np.zeros((nodes, 0), int), np.zeros(0)
        )
        common = simulated_speed.TASK | {"dataset": dataset, "shards": shards}
        common |= {"nodes": nodes, "num-server-rounds": WARM_UP + rounds}
        with Testbed.made(out, nodes, common) as bed:

            def tutorial(folder: Path, turns: int) -> None:
                bed.flwr_run(simulated_speed.tutorial_app(dataset, parts, folder, turns)).wait()
                if not (folder / "trained").exists():
                    raise SystemExit(bed.log("flwr"))

            bed.start()
            seconds = {"thinwire": bed.run("ours", {}).seconds[WARM_UP + 1 :]}
            seconds["tutorial, on the same SuperNodes"] = take_turns({"": tutorial}, rounds)[""]
            bed.stop_all()
            bed.start_stock()
            seconds["tutorial, on stock Flower"] = take_turns({"": tutorial}, rounds)[""]
    ours = seconds["thinwire"].median()
    return [
        {"a round of": name, "median s": f"{s.median():.2f}", "× ours": f"{s.median() / ours:.1f}"}
        for name, s in seconds.items()
    ]


def refusals(dataset: str, out: Path) -> Rows:
    """Strangers knock during a direct consensus, and one device sends payloads that are no good."""
    said = {}
    with Testbed.made(out, NODES, task(dataset, 4)) as bed:
        bed.federate(other := out.absolute() / "other", task(dataset, 4))
        unregistered = shutil.copytree(bed.federation / "device0", bed.folder / "unregistered")
        shutil.copy(other / "device0" / "node.key", unregistered)
        bed.start(SERVER, *bed.devices[:-1])
        bed.start(bed.devices[-1], SPOIL="1")
        for name, how in (("fedavg", {}), ("direct", {"strategy": "consensus"})):
            bed.run(name, how | {"uplink": "benchmarks.spoiled:Spoiled"})
            nodes = pd.read_csv(bed.folder / name / "nodes.csv")
            for row in nodes[nodes.status == "rejected"].itertuples():
                said[f"{name}, round {row.round} of 4, node {row.node}"] = row.reason
        knock = [sys.executable, "-m", "benchmarks.spoiled", bed.addresses["device0"]]
        for name, command in {
            "an unregistered node": [*THINWIRE, "device", str(unregistered)],
            "a wrong certificate": [*THINWIRE, "device", str(other / "device0")],
            "a stranger at a peer port": [
                *knock,
                str(other / "device1"),
                str(bed.federation / SERVER),
            ],
            "a member of no run there": [
                *knock,
                str(bed.federation / "device1"),
                str(bed.federation / SERVER),
            ],
        }.items():
            code = bed.spawn("stranger", command, name).wait()
            said[name] = f"exit {code}: {bed.log(name).strip().splitlines()[-1]}"
    return [{"case": case, "answer": answer} for case, answer in said.items()]


STUDIES = {s.__name__.replace("_", "-"): s for s in (methods, traffic, thin_link, speed, refusals)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    dataset = str(Path(args.dataset).absolute()) if "." in args.dataset else args.dataset
    print_table(STUDIES[args.study](dataset, args.out))


if __name__ == "__main__":
    main()
