"""How many Ray workers this machine can carry, and their share of its GPUs."""

import math
import os
import subprocess
from dataclasses import dataclass

import joblib
import psutil

_PROCESS_BYTES = 1 << 30
"""About what a process takes once it has imported TensorFlow and trained."""


@dataclass(frozen=True)
class Resources:
    """The workers of one simulation, and the GPUs that they share."""

    workers: int
    gpus: int = 0

    @classmethod
    def of_this_machine(cls, busy_nodes: int, threads: int, workers: int | None) -> "Resources":
        """Take a worker for each `threads` cores, as far as memory and `busy_nodes` go."""
        if workers is None:
            cores = joblib.cpu_count()  # It honours affinity and a container's quota.
            by_memory = psutil.virtual_memory().available // _PROCESS_BYTES - 1
            workers = max(1, min(cores // (threads or cores), by_memory, busy_nodes))
        return cls(workers, count_gpus())

    def federation_config(self, nodes: int) -> str:
        """Return the value of `flwr run --federation-config`."""
        settings = {
            "num-supernodes": nodes,
            "init-args-num-cpus": self.workers,
            "client-resources-num-cpus": 1,
            "init-args-num-gpus": self.gpus,
            "client-resources-num-gpus": self._gpu_share(),
        }
        return " ".join(f"{key}={value}" for key, value in settings.items())

    def _gpu_share(self) -> float:
        if not self.gpus:
            return 0.0
        # Ray splits no worker across cards, and counts in ten-thousandths. A power of two is
        # exact in Flower's single precision too, up to the 16 workers a card that it allows.
        per_card = math.ceil(self.workers / self.gpus)
        return float(2.0 ** -min(math.ceil(math.log2(per_card)), 4))


def count_gpus() -> int:
    """Return the number of NVIDIA GPUs that CUDA would let this process see."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    cards = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    return min(cards, sum(item.strip() not in ("", "-1") for item in visible.split(",")))
