"""Real servers and devices in network namespaces, with mutual TLS. Needs root.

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
from fl_app.server import bundle
from simulations import settings

NODES = 3
CODEC = "budget(ratio=2000)"
COMPRESSED = {"uplink": CODEC, "downlink": CODEC}
DIRECT = {"strategy": "consensus", "uplink": "budget(ratio=200)"}
WARM_UP = 2
MONTH = 30 * 86_400
HEADERS = 66
"""Ethernet, IPv4, and TCP with timestamps."""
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
    marks, process, numbers = [bed.counters(*bed.devices)], start(), []
    for number in (WARM_UP, last):
        until(lambda number=number: bed.rounds_done(name) >= number)
        marks.append(bed.counters(*bed.devices))
        numbers.append(bed.rounds_done(name))
    until(lambda: RunFolder(bed.folder / name).info()["status"] != "running")
    process.wait()
    time.sleep(1)
    rounds, turns = pd.read_csv(bed.folder / name / "rounds.csv"), NODES * np.ptp(numbers)
    later, wire = rounds[numbers[0] + 1 : numbers[1] + 1], (marks[2] - marks[1]) / turns
    whole, payload = (bed.counters(*bed.devices) - marks[0]) / NODES, ["bytes_up", "bytes_down"]
    return {
        "payload a round": later[payload].to_numpy().sum() / turns,
        "interface a round": wire.bytes,
        "frames a round": wire.packets,
        "payload in all": rounds[payload].to_numpy().sum() / NODES,
        "interface in all": whole.bytes,
        "less headers": whole.bytes - HEADERS * whole.packets,
        "link_bytes": rounds.link_bytes.sum() / NODES,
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
        scored = COMPRESSED | {"node-evaluation": "all"}
        for name, how in (("none", {}), ("budget", COMPRESSED), ("budget-scored", scored)):
            found[name] = _counted(bed, name, lambda n=name, h=how: bed.submit(n, h), 55)
        for name, codec in (("direct-none", "none"), ("direct-budget", DIRECT["uplink"])):
            found[name] = _counted_direct(bed, name, DIRECT | {"uplink": codec})
    return _formatted(found)


def _formatted(found: dict[str, dict[str, float]]) -> Rows:
    table = pd.DataFrame(found).T.map("{:,.0f}".format, na_action="ignore").fillna("")
    return table.reset_index(names="run").to_dict("records")


def stock(dataset: str, out: Path) -> Rows:
    """The same with Flower's own commands, for six rounds, and then idle for a minute."""
    with Testbed.made(out, NODES, task(dataset, 6) | {"evaluate-every": 0}) as bed:
        bed.start_stock()
        found = _counted(bed, "stock", lambda: _stock_run(bed, "stock", COMPRESSED), 5)
        print_table(_idle(bed, 60))
    return _formatted({"stock": found})


def idle(dataset: str, out: Path) -> Rows:
    """Connected devices with nothing to do, for five times their keep-alive."""
    with Testbed.made(out, NODES, task(dataset, 1)) as bed:
        bed.start()
        until(lambda: all("Waiting for runs" in bed.log(host) for host in bed.devices))
        time.sleep(30)
        return _idle(bed, 750)


def _idle(bed: Testbed, seconds: int) -> Rows:
    before = bed.counters(*bed.devices)
    time.sleep(seconds)
    size = (bed.counters(*bed.devices) - before).bytes / NODES
    row = {"idle s": seconds, "bytes": size, "MB a month": size / seconds * MONTH / 1e6}
    return [{key: f"{value:,.1f}" for key, value in row.items()}]


def _counted_direct(bed: Testbed, name: str, how: dict[str, Any]) -> dict[str, float]:
    """Devices run ahead of the server's rounds, so these are means over the whole run."""
    before, server_before = bed.counters(*bed.devices), bed.counters(SERVER)
    rounds = bed.run(name, how)
    total, turns = bed.counters(*bed.devices) - before, NODES * (len(rounds) - 1)
    between = total - (bed.counters(SERVER) - server_before)
    once = (total - between / 2) / NODES
    return {  # A device's interface has what it sends and what it receives.
        "payload a round": 2 * rounds.bytes_peer.sum() / turns,
        "interface a round": between.bytes / turns,
        "frames a round": between.packets / turns,
        "payload in all": 2 * rounds.bytes_peer.sum() / NODES,
        "interface in all": total.bytes / NODES,
        "less headers": once.bytes - HEADERS * once.packets,
        "link_bytes": rounds.link_bytes.sum() / NODES,
    }


def bad_link(dataset: str, out: Path) -> Rows:
    """10 kbit/s, a round trip of 600 ms, and 5% loss. The link drops for a minute in round 2."""
    common = {"dataset": dataset, "nodes": 2, "num-server-rounds": 3}
    common |= {"uplink": "float16", "downlink": "budget(ratio=100)"}
    with Testbed.made(out, 2, common) as bed:
        bed.impair(10_000, 0.6, 0.05)
        bed.start()
        launcher = bed.submit("run", {})
        until(lambda: time.sleep(1) or bed.rounds_done("run") >= 1, 1000)
        for connected, seconds in ((False, 20), (True, 60)):
            time.sleep(seconds)
            for host in bed.devices:
                bed.plug(host, connected)
        if launcher.wait():
            raise SystemExit(bed.log("run"))
    simulate(out / "simulated", common)
    print(f"The same weights as in simulation: {_same_weights(out / 'run', out / 'simulated')}")
    columns = ["round", "nodes_trained", "bytes_up", "bytes_down", "link_bytes", "seconds"]
    return pd.read_csv(out / "run" / "rounds.csv")[columns].round().to_dict("records")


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


def speed(dataset: str, out: Path, release: Path | None = None) -> Rows:
    """A round of two devices, which have a core each.

    The devices of a `release` are SuperNodes that keep any app's process alive: the fairer rival.
    """
    nodes, rounds = 2, 6
    parts = np.arange(nodes * simulated_speed.IMAGES).reshape(nodes, -1)
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(
            shards := Path(scratch, "shards"), parts, np.zeros((nodes, 0), int), np.zeros(0)
        )
        common = simulated_speed.TASK | {"dataset": dataset, "shards": shards}
        common |= {"nodes": nodes, "num-server-rounds": WARM_UP + rounds}
        with Testbed.made(out, nodes, common, release) as bed:

            def tutorial(folder: Path, turns: int) -> None:
                bed.flwr_run(simulated_speed.tutorial_app(dataset, parts, folder, turns)).wait()
                if not (folder / "trained").exists():
                    raise SystemExit(bed.log("flwr"))

            bed.start()
            seconds = {"thinwire": bed.run("ours", {}).seconds[WARM_UP + 1 :]}
            bed.stop_all()
            if release:
                bed.start(release=release)
                seconds["tutorial, kept alive"] = take_turns({"": tutorial}, rounds)[""]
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
        impostor = shutil.copytree(bed.federation / "device0", bed.folder / "impostor")
        shutil.copy(bed.federation / "device1" / "device.toml", impostor)
        bed.start(SERVER, *bed.devices[:-1])
        bed.start(bed.devices[-1], SPOIL="1")
        for name, how in (("fedavg", {}), ("direct", {"strategy": "consensus"})):
            bed.run(name, how | {"uplink": "benchmarks.spoiled:Spoiled"})
            nodes = pd.read_csv(bed.folder / name / "nodes.csv")
            for row in nodes[nodes.status == "rejected"].itertuples():
                said[f"{name}, round {row.round} of 4, node {row.node}"] = row.reason
        knock = [sys.executable, "-m", "benchmarks.spoiled", bed.addresses["device0"]]
        for name, command in {
            "a device that claims another's shard": [*THINWIRE, "device", str(impostor)],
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


STUDIES = {
    study.__name__.replace("_", "-"): study
    for study in (methods, traffic, stock, idle, thin_link, bad_link, speed, refusals)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--release", type=Path, help="for speed: a checkout of d4fd53f")
    args = parser.parse_args()
    dataset = str(Path(args.dataset).absolute()) if "." in args.dataset else args.dataset
    print_table(STUDIES[args.study](dataset, args.out, *filter(None, [args.release])))


if __name__ == "__main__":
    main()
