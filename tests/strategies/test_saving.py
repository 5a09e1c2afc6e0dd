"""A strategy that is rebuilt from its saved state after every round does the same as ever."""

import numpy as np
import pytest

from fl_app.checkpoints import state_file
from fl_app.grids.run_grid import RunGrid
from strategies import aggregation
from strategies.delay import Delay
from strategies.parameter_server import ParameterServer
from tests.federations import Asynchronous, Federation, link_of
from tests.strategies.consensus.swarm import Swarm

GOALS = np.random.default_rng(0).normal(size=(4, 20, 12)).astype(np.float32)
INITIAL = {"w": np.zeros((20, 12), np.float32), "count": np.array(0)}


def train(shard, number, weights):
    return {"w": (weights["w"] + GOALS[shard]) / 2, "count": weights["count"] + shard}


def in_rounds(codec, **options):
    return lambda: Federation(INITIAL, train, 4, link_of(codec, codec), **options)


def asynchronous(codec, **options):
    return lambda: Asynchronous(
        INITIAL, train, [1, 1.3, 2, 9], link_of(codec, codec), rate=1e4, **options
    )


def swarm(codec, **options):
    def step(shard, number, w):
        return (w + GOALS[shard]) / 2

    return lambda: Swarm(4, step, "ring", codec, initial=INITIAL["w"], **options)


CASES = {
    "budget": in_rounds("budget(bytes=120)", fraction_train=0.5),
    "lossaware": in_rounds("lossaware(bits=2)"),
    "delayed": lambda: in_rounds(
        "qsgd", kind=ParameterServer, delay=Delay([3], 3), finishes=lambda n, r: n == r == 2
    )(),
    "adam": in_rounds("topk(k=30)", server_optimizer="adam"),
    "asynchronous yogi": asynchronous("none", size=3, server_optimizer="yogi"),
    "balanced": asynchronous("budget(bytes=120)"),
    "spilled": asynchronous("lossaware(bits=2)", store={"max_bytes": 1500}),
    "compensated": asynchronous("qsgd", strength=0.3),
    "median": asynchronous("none", size=3, aggregation=aggregation.Median(), active_nodes=3),
    "lagging": swarm("topk(k=30)", max_lag=2, seconds=[1, 1, 2, 5], message_loss=0.2),
}


def renaming(local):
    (grid := RunGrid(local)).context = local.context
    return grid


def history(make, path=None):
    run, seen = make(), []
    run.grid = steady = renaming(local := run.grid)
    for _ in range(14):
        metrics = run.round()
        sent = [(t.bytes_up, t.bytes_down, t.bytes_peer) for t in metrics.traffic.values()]
        seen.append((sorted(sent), metrics.simulated_seconds, [o.status for o in metrics.outcomes]))
        if path:
            if dispatcher := getattr(run.strategy, "dispatcher", None):
                steady.collect_early(dispatcher.in_flight.awaited, 1)
            parts = (run.strategy, run.strategy.registry, steady)
            state_file.write(path, [part.snapshot() for part in parts])
            run.strategy, run.grid = make().strategy, (steady := renaming(local))
            parts = (run.strategy, run.strategy.registry, steady)
            with state_file.reading(path) as states:
                for part, state in zip(parts, states, strict=True):
                    part.restore(state)
    return seen, (run.models if isinstance(run, Swarm) else run.weights["w"]).tobytes()


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_the_saved_state_is_all_there_is(make, tmp_path):
    assert history(make, tmp_path / "state.zip") == history(make)
