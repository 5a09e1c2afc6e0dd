"""Contenders that run side by side and take turns, one round each.

A shared machine's speed drifts from minute to minute. Taking turns gives every contender the same
drift, so the ratios between them hold.
"""

import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from benchmarks.common import simulate
from strategies.scheduling.schedules import Random, Schedule

WARM_UP = 2
MEMORY = "memory"
"""The file in which a run leaves its server's resident bytes, before each turn."""
Contender = Callable[[Path, int], Any]
"""Called with a folder and a number of turns: it calls `wait_for_turn` so often, between rounds."""


def wait_for_turn(folder: str | Path) -> None:
    """Say that a round is over, and wait for the next turn."""
    with socket.socket(socket.AF_UNIX) as gate:
        gate.connect(f"{folder}/gate")
        gate.recv(1)


def gated(folder: str, head_start: int) -> Schedule:
    """Return the default schedule, made to wait for its turn after `head_start` rounds."""

    def schedule(server_round: int, *arguments: Any) -> Any:
        if server_round > head_start:
            Path(folder, MEMORY).write_text(str(psutil.Process().memory_info().rss))
            wait_for_turn(folder)
        return Random()(server_round, *arguments)

    return schedule


def thinwire(overrides: Mapping[str, Any], head_start: int = 0, **options: Any) -> Contender:
    """Return a real run as a contender. A turn spans all that it does from round to round."""

    def run(folder: Path, turns: int) -> None:
        schedule = f"{__name__}:gated(folder='{folder}', head_start={head_start})"
        gate = {"schedule": schedule, "num-server-rounds": head_start + turns}
        simulate(folder / "run", {**overrides, **gate}, **options)

    return run


def _arrival(gate: socket.socket, contender: Future) -> socket.socket:
    while not contender.done():
        try:
            return gate.accept()[0]
        except TimeoutError:
            continue
    raise SystemExit(f"a contender ended early: {contender.exception()}")


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> pd.DataFrame:
    """Return each contender's seconds for each of `rounds` rounds, after a warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gates, futures, waiting = {}, {}, {}
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(contenders)) as pool:
        try:
            for number, (name, contender) in enumerate(contenders.items()):
                folder = Path(root, str(number))
                folder.mkdir()
                gates[name] = socket.create_server(f"{folder}/gate", family=socket.AF_UNIX)
                gates[name].settimeout(1)
                futures[name] = pool.submit(contender, folder, WARM_UP + rounds + 1)
            for name in contenders:
                waiting[name] = _arrival(gates[name], futures[name])
            for _ in range(WARM_UP + rounds):
                for name in contenders:
                    start = time.perf_counter()
                    waiting[name].close()
                    waiting[name] = _arrival(gates[name], futures[name])
                    seconds[name].append(time.perf_counter() - start)
        finally:
            for end in (*waiting.values(), *gates.values()):
                end.close()
        for future in futures.values():
            future.result()
    return pd.DataFrame(seconds)[WARM_UP:]
