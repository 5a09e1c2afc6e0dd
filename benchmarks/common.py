"""What the benchmarks share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

import simulations
from fl_app.run_folder import RunFolder
from simulations import settings
from simulations.engines import launcher

EXPERIMENTS = Path(simulations.__file__).parent / "experiments"


def simulate(
    out: Path, overrides: Mapping[str, Any], experiment: str | None = None, **options: Any
) -> pd.DataFrame:
    """Make a run as `thinwire run` does, unless `out` holds it. Return its rounds."""
    folder = RunFolder(out)
    if not (info := folder.info()):
        file = EXPERIMENTS / f"{experiment}.toml" if experiment else None
        config, nodes = settings.gather(file, {**overrides, "output-dir": str(out)}, None)
        info = launcher.launch(config, nodes, **options).info()
    if info["status"] != "finished":
        raise SystemExit(f"{out}: {info['status']}: {info.get('error', '')}")
    return pd.read_csv(out / "rounds.csv", index_col="round")


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print rows as a Markdown table."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), flush=True)


def peak_megabytes(process: psutil.Process) -> float:
    """Return the most that a process has had resident. `ru_maxrss` would include its parent's."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    found = re.search(r"VmHWM:\s*(\d+)", status)
    return int(found[1]) * 1024 / 1e6 if found else 0.0
