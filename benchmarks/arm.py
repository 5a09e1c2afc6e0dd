"""An emulated ARM device trains beside two x86-64 ones, under `compression=auto`, and predicts.

    python -m benchmarks.arm WEATHER --root build/arm --out runs/arm

It needs Debian 12, `qemu-user` and `mmdebstrap`. The first call unpacks Debian's Python for arm64
and a device's wheels into `--root`, and changes nothing outside it.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import thinwire
from benchmarks.common import print_table
from benchmarks.fleet import Fleet

_PROJECT = Path(__file__).parent.parent
_PLATFORMS = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 37)]
_PYTHON = """#!/bin/sh
export PYTHONHOME={root}/system/usr PYTHONPATH={root}/wheels NUMBA_CACHE_DIR={root}/cache
exec qemu-aarch64 -cpu cortex-a53 -L {root}/system -0 "$0" {root}/system/usr/bin/python3.11 -P "$@"
"""
_CORE = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4

"""
"""In the emulated /proc/cpuinfo. LiteRT for ARM crashes on that of the host."""


def install(root: Path) -> None:
    """Make `root/python`, which runs a light install on a Raspberry Pi Zero 2's processor."""
    root.mkdir(parents=True, exist_ok=True)
    if not (root / "system").exists():
        packages = ["--variant=extract", "--arch=arm64", "--include=python3.11,libstdc++6"]
        sources = [Path("/etc/apt/sources.list"), *Path("/etc/apt/sources.list.d").glob("debian*")]
        mirrors = [path for path in sources if path.exists()]
        subprocess.check_call(["mmdebstrap", *packages, "bookworm", root / "system", *mirrors])
    (root / "system/proc").mkdir(exist_ok=True)
    cores = map(_CORE.format, range(psutil.cpu_count()))
    (root / "system/proc/cpuinfo").write_text("".join(cores))
    wheels = [*_PLATFORMS, "--platform=manylinux2014_aarch64", "--python-version=3.11"]
    wheels += ["--only-binary=:all:", "--upgrade", f"--target={root / 'wheels'}"]
    project = ["--constraint", _PROJECT / "constraints.txt", _PROJECT / "device"]
    subprocess.check_call([sys.executable, "-m", "pip", "install", "--quiet", *wheels, *project])
    (root / "python").write_text(_PYTHON.format(root=shlex.quote(str(root))))
    (root / "python").chmod(0o755)


class MixedFleet(Fleet):
    """Every command that names device 0 runs on the `python` for ARM."""

    python: Path

    def launch(self, *words: str) -> psutil.Popen:
        """Start a command."""
        if str(self.device(0)) not in words:
            return super().launch(*words)
        with (self.out / "arm.log").open("a") as log:
            command = [self.python, "-m", "thinwire", *words]
            return psutil.Popen(command, cwd=self.out, stdout=log, stderr=log)


def main() -> None:
    """Print the ARM device's rounds. Fail if a model was sent again, or its answers differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weather", type=Path)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    install(args.root.absolute())
    fleet = MixedFleet(args.weather, args.out.absolute(), seed=0, runtime="auto")
    fleet.python = args.root.absolute() / "python"
    machine = [fleet.python, "-c", "import platform; print(platform.machine())"]
    print("device 0 is", subprocess.check_output(machine, text=True).strip())
    with fleet.running():
        run = fleet.train(["num-server-rounds=10", "quorum=3", "round-timeout=3600"])
    nodes = pd.read_csv(run.path / "nodes.csv")
    columns = ["round", "status", "bytes_up", "bytes_down", "resent"]
    print_table(nodes[nodes.node == 0][columns].to_dict("records"))
    assert (nodes.status == "trained").all()
    assert not nodes.resent.any()
    fleet.command("predict", str(fleet.device(0)), str(fleet.log(0)), "--out", "answers.csv")
    answers = pd.read_csv(fleet.out / "answers.csv").temp
    expected = thinwire.load(run.path).predict(fleet.log(0)).temp.dropna()
    distance = np.abs(answers.to_numpy() - expected.to_numpy()).max()
    print(f"its {len(answers)} forecasts are within {distance:.1e} °F of Keras' on this machine")
    assert distance < 1e-3


if __name__ == "__main__":
    main()
