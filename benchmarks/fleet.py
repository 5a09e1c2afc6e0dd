"""A year of `weather` on three real devices, with a retraining each month.

    python -m benchmarks.fleet year WEATHER --out runs/year
    python -m benchmarks.fleet faults WEATHER --out runs/faults

The server and the devices are processes on this machine, with mutual TLS over loopback.
"""

import argparse
import contextlib
import gzip
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import thinwire
from benchmarks.common import peak_megabytes, print_table
from fl_app.federation.trail import Trail
from fl_app.run_folder import RunFolder
from fl_app.shelf import Shelf
from simulations.engines.superlink import free_ports
from thinwire.server import status

THINWIRE = [sys.executable, "-m", "thinwire"]
HORIZON = 6
FIRST_RUNS = {
    "default": [],
    "detector": ["task=reconstruction", "window=6"],
    "local": [],
    "personal": [],
}
EVERY_RUN = {"local": ["strategy=local"], "personal": ["personal-epochs=3"]}
MONTHLY = ["model=latest", "history=90d", "num-server-rounds=10"]


def _options(pairs: list[str]) -> list[str]:
    return [word for pair in pairs for word in ("-c", pair)]


class Fleet:
    """A federation whose devices' logs grow month by month. Its example is EWR's January."""

    def __init__(self, weather: Path, out: Path, seed: int, runtime: str) -> None:
        self.out = out
        self.folder = out / "field"
        self.years = [pd.read_csv(path) for path in sorted(weather.glob("*.csv"))]
        self.shards = range(len(self.years))
        self._services: dict[int | None, psutil.Popen] = {}
        self._runs = 0
        out.mkdir(parents=True)
        self.month(0, 1).to_csv(out / "example.csv", index=False)
        task = ["dataset=example.csv", "target=temp", f"horizon={HORIZON}", "compression=auto"]
        places = ["--server", f"127.0.0.1:{free_ports(1)[0]}", "--nodes", "3", "--out", "field"]
        task += [f"seed={seed}", f"runtime={runtime}"]
        self.command("federate", "--own-data", *places, *_options(task))
        self.grow(1)

    def month(self, shard: int, month: int) -> pd.DataFrame:
        """Return a device's rows of one month."""
        year = self.years[shard]
        return year[year.time_hour.str[5:7].astype(int) == month]

    def device(self, shard: int) -> Path:
        """Return a device's folder."""
        return self.folder / f"device{shard}"

    def log(self, shard: int) -> Path:
        """Return the path of a device's log."""
        return self.device(shard) / "data.csv"

    def grow(self, month: int) -> None:
        """Append a month to each log."""
        for shard in self.shards:
            self.month(shard, month).to_csv(
                self.log(shard), mode="a", header=month == 1, index=False
            )

    def launch(self, *words: str) -> psutil.Popen:
        """Start a command, whose output goes to `commands.log`."""
        with (self.out / "commands.log").open("a") as log:
            return psutil.Popen([*THINWIRE, *words], cwd=self.out, stdout=log, stderr=log)

    def command(self, *words: str) -> None:
        """Run a command that must succeed."""
        if self.launch(*words).wait():
            raise SystemExit(f"thinwire {' '.join(words)} failed; see {self.out}/commands.log")

    def start(self, shard: int | None) -> None:
        """Start a device, or with None the server."""
        words = ["server", "field"] if shard is None else ["device", str(self.device(shard))]
        self._services[shard] = self.launch(*words)

    def kill(self, shard: int) -> None:
        """Cut a device's power."""
        _kill(self._services[shard])

    def wait_for_devices(self) -> None:
        """Return once all are online."""
        while not all(row["online"] for row in status.devices(self.folder)[0]):
            time.sleep(0.5)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep the server and the devices up."""
        try:
            for shard in (None, *self.shards):
                self.start(shard)
            self.wait_for_devices()
            yield
        finally:
            for service in self._services.values():
                service.terminate()
                service.wait()

    def run_words(self, settings: list[str]) -> list[str]:
        """Return the command of the next run."""
        self._runs += 1
        return ["run", "--federation", "field", "--out", f"runs/{self._runs}", *_options(settings)]

    def train(self, settings: list[str]) -> RunFolder:
        """Make a run."""
        self.command(*self.run_words(settings))
        return RunFolder(self.out / "runs" / str(self._runs))

    def used_bytes(self) -> np.ndarray:
        """Return what each device has sent and received, with packet headers."""
        time.sleep(1)
        return np.array([row["bytes_this_month"] for row in status.devices(self.folder)[0]])

    def errors(self, model: Any, shard: int, month: int) -> pd.DataFrame:
        """Return the absolute errors of a model and of the last value, for a month's rows."""
        year = self.years[shard]
        temps = year.temp.set_axis(pd.to_datetime(year.time_hour).dt.tz_localize(None))
        rows = self.month(shard, month).index
        answers = model.predict(year.loc[max(rows[0] - 23, 0) : rows[-1]])
        truth = temps.reindex(answers.forecast_time).to_numpy()
        found = {"model": answers.temp - truth, "last": temps[answers.time].to_numpy() - truth}
        return pd.DataFrame(found).abs().dropna()


def _kill(process: psutil.Popen) -> None:
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def year(fleet: Fleet, names: list[str]) -> None:
    """Score each month with the models that were in use before it."""
    errors: dict[tuple[str, int], list[pd.DataFrame]] = {}
    alarms = []
    monthly = []
    starts = []
    for month in range(1, 12):
        used = np.zeros(len(fleet.shards))
        for name in names:
            before = fleet.used_bytes()
            settings = MONTHLY if month > 1 else FIRST_RUNS[name]
            run = fleet.train([f"name={name}", *settings, *EVERY_RUN.get(name, [])])
            if name in ("default", "detector"):
                used += fleet.used_bytes() - before
                first, second, *_ = run.rows("rounds")
                starts += [int(first["link_bytes"]) + int(second["bytes_down"])] * (month > 1)
        monthly.append(used.max())
        fleet.grow(month + 1)
        for shard in fleet.shards:
            models = {name: thinwire.load(fleet.device(shard), name=name) for name in names}
            if detector := models.pop("detector", None):
                count = len(fleet.month(shard, month + 1))
                alarms.append(detector.predict(fleet.log(shard), last=count).alarm)
            for name, model in models.items():
                errors.setdefault((name, shard), []).append(fleet.errors(model, shard, month + 1))
                if name == "default" and month == 1:
                    later = [fleet.errors(model, shard, each) for each in range(2, 13)]
                    errors["once", shard] = later
    means = {key: pd.concat(parts).mean() for key, parts in errors.items()}
    rows = [
        {"forecast": "last value"} | {n: f"{means['once', n]['last']:.3f}" for n in fleet.shards}
    ]
    for name in dict.fromkeys(name for name, _ in means):
        rows.append({"forecast": name} | {n: f"{means[name, n].model:.3f}" for n in fleet.shards})
    print_table(rows)
    print(f"the most bytes of a device in each month: {[int(size) for size in monthly]}")
    print(f"from latest to the first update, a device's bytes: at most {max(starts) / 3:.0f}")
    if alarms:
        print(f"the detector's alarms: {pd.concat(alarms).mean():.2%} of the rows")
    before = fleet.used_bytes()
    fleet.command("rollback", "field", "--name", "default")
    print(f"a rollback: at most {(fleet.used_bytes() - before).max()} bytes for a device")
    _predict_costs(fleet)


def _predict_costs(fleet: Fleet) -> None:
    """Compare `thinwire predict` on a log of one year and of ten."""
    year = fleet.years[0]
    decade = [year.assign(time_hour=str(n) + year.time_hour.str[4:]) for n in range(2004, 2014)]
    pd.concat(decade).to_csv(fleet.out / "decade.csv", index=False)
    fleet.command("export", str(fleet.device(0)), "--format", "tflite", "--out", "lite")
    for source in (str(fleet.device(0)), "lite"):
        for options in (["--last", "1"], []):
            costs = []
            for log in (str(fleet.log(0)), "decade.csv"):
                process = fleet.launch("predict", source, log, "--out", "answers.csv", *options)
                peak = 0.0
                while process.status() != psutil.STATUS_ZOMBIE:
                    peak = max(peak, peak_megabytes(process))
                    time.sleep(0.005)
                costs.append(np.array([sum(process.cpu_times()[:2]), peak]))
                assert not process.wait()
            seconds, memory = costs[1] / costs[0]
            case = " ".join(["predict", Path(source).name, *options])
            print(f"{case}: ten years over one: processor time {seconds:.2f}, memory {memory:.2f}")


def faults(fleet: Fleet) -> None:
    """Inject each fault, while every device predicts again and again."""
    fleet.train([])
    models = [thinwire.load(fleet.device(shard)) for shard in fleet.shards]
    shelf = Shelf(fleet.device(0))

    def newest() -> int:
        return Trail.read(fleet.folder / "server", "default").versions[-1].number

    def ruinous_run() -> None:
        fleet.train([*MONTHLY, "optimizer=adam", "learning-rate=10", "compression=none"])

    def bad_cell() -> None:
        fleet.log(0).write_text(fleet.log(0).read_text().replace(",10.0\n", ",1#.0\n", 1))
        fleet.train(MONTHLY)

    def rotation() -> None:
        log = fleet.log(0)
        log.with_name("data.csv.1.gz").write_bytes(gzip.compress(log.read_bytes()))
        log.write_text("")
        fleet.train(MONTHLY)

    def killed(is_due: Callable[[int], bool], *, device: bool) -> Callable[[], None]:
        def fault() -> None:
            number = newest() + 1
            run = fleet.launch(*fleet.run_words([*MONTHLY, "round-timeout=90"]))
            while not is_due(number):
                if run.poll() is not None:
                    raise SystemExit("the run ended before that stage")
                time.sleep(0.001)
            fleet.kill(0) if device else _kill(run)
            if device:
                fleet.start(0)
            run.wait()
            fleet.wait_for_devices()

        return fault

    cases = {
        "a ruinous run": ruinous_run,
        "a bad cell": bad_cell,
        "a rotation": rotation,
        "the run is killed while devices judge": killed(
            lambda n: shelf.folder(n).exists(), device=False
        ),
        "a device is killed while it writes the version": killed(
            lambda n: shelf.folder(n).with_name(".draft").exists(), device=True
        ),
        "a device is killed before the release": killed(
            lambda n: shelf.folder(n).exists(), device=True
        ),
        "a device is killed as it switches": killed(
            lambda n: shelf.orders().newest == n, device=True
        ),
    }
    rows = []
    for month, (name, fault) in enumerate(cases.items(), 2):
        fleet.grow(month)
        with _predicting(fleet, models) as misses:
            fault()
        for shard in fleet.shards:
            folders = (fleet.device(shard), Shelf(fleet.device(shard)).folder_in_use())
            paths = (folder / "model.keras" for folder in folders)
            top, own = (path.exists() and path.read_bytes() for path in paths)
            assert top == own  # A device that answers with the baseline has neither.
        versions = [Shelf(fleet.device(shard)).in_use() for shard in fleet.shards]
        used = ["baseline" if v.verdict.uses == "baseline" else v.number for v in versions]
        rows.append(
            {
                "fault": name,
                "its version": newest(),
                "in use afterwards": used,
                "forecasts": len(misses),
                "failed": int(np.isnan(misses).sum()),
                "furthest from the last reading, °F": f"{np.nanmax(misses):.1f}",
            }
        )
    print_table(rows)


@contextlib.contextmanager
def _predicting(fleet: Fleet, models: list[Any]) -> Iterator[list[float]]:
    """Give the distance of each forecast from the last reading, or NaN for one that failed."""
    distances: list[float] = []
    done = threading.Event()
    readings = [
        pd.read_csv(fleet.log(shard), usecols=[1], header=None).iloc[-1, 0]
        for shard in fleet.shards
    ]

    def predict() -> None:
        for shard, model in enumerate(models):
            try:
                distances.append(
                    abs(model.predict(fleet.log(shard), last=1).temp[0] - float(readings[shard]))
                )
            except thinwire.ThinwireError:
                distances.append(np.nan)

    def repeat() -> None:
        while not done.wait(3):
            predict()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield distances
    finally:
        done.set()
        thread.join()
    predict()


def main() -> None:
    """Run one of the two benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["year", "faults"])
    parser.add_argument("weather", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--names", nargs="+", choices=FIRST_RUNS, default=list(FIRST_RUNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtime", default="litert")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    fleet = Fleet(args.weather, args.out.absolute(), args.seed, args.runtime)
    with fleet.running():
        year(fleet, args.names) if args.benchmark == "year" else faults(fleet)


if __name__ == "__main__":
    main()
