"""The two engines, side by side. A sweep makes the runs on each."""

import socket
from types import SimpleNamespace

import pytest

from fl_app.config import load_config
from fl_app.run_folder import RunFolder
from simulations import sweep
from simulations.engines.flower import FlowerEngine
from simulations.sweep_file import Sweep
from tests.support import same_results, table
from thinwire_link.common.errors import FederationError

SWEEP = """
[base]
num-server-rounds = 4
model = "own:small(dropout=0.2, batch_norm=true)"
"uplink, downlink" = "own:Stochastic(step=0.002)"
optimizer = "adam"
optimizer-state = "kept"
augment = true

[[variants]]
name = "fedavg"
fraction-train = 0.3

[[variants]]
name = "asynchronous"
strategy = "parameter-server"
asynchronous = true
buffer-size = 3
node-speeds = "lognormal(sigma=0.5)"
speed-jitter = 0.2
link-profile = "3g,dsl"
drop-out-rate = 0.1
delay-compensation = 0.3

[[variants]]
name = "consensus"
strategy = "consensus"
active-nodes = 3
topology = "random(neighbors=1, mutual=true)"
gradient-exchange = "two-stage"
max-lag = 1
node-speeds = "lognormal"
message-loss = 0.1
evaluate-every = 0

[[variants]]
name = "broken"
model = "own:broken"

[[variants]]
name = "parameter-server"
strategy = "parameter-server"
server-step = 0.8
active-nodes = 3
model = "own:small"
"uplink, downlink" = "budget(ratio=10)"

[[variants]]
name = "private"
active-nodes = 3
model = "own:small(dropout=0.2)"
privacy = "dp-sgd(rounds=4, noise=seed)"
secure-aggregation = true
"uplink, downlink" = "summable(ratio=4)"

[[variants]]
name = "local"
strategy = "local"
active-nodes = 3
model = "own:small"
evaluate-every = 0

[[variants]]
name = "centralized"
strategy = "centralized"
model = "own:small"
"""
ENDLESS = """
[[variants]]
name = "endless"
model = "own:small"
num-server-rounds = 9999
"""


@pytest.mark.flower
def test_flower_on_two_workers_and_local_on_one_agree_bit_for_bit(thinwire, tmp_path, monkeypatch):
    """Flower gets a proxy that refuses everything, and at the end loses a worker."""
    (tmp_path / "modes.toml").write_text(SWEEP + ENDLESS)
    (tmp_path / "local.toml").write_text(SWEEP)
    flower, local = tmp_path / "[on] 'flower'", tmp_path / "local"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        options = ("--engine", "flower", "--workers", 2, "--out", flower)
        command = thinwire("sweep", "modes.toml", *options, http_proxy=proxy, HTTPS_PROXY=proxy)
        monkeypatch.chdir(tmp_path)
        sweep.run(Sweep.read(tmp_path / "local.toml"), local, workers=1)
        for variant in Sweep.read(tmp_path / "modes.toml").variants:  # Each starts Ray anew.
            claimed = flower / f"{variant['name']}-seed0"
            command.until(lambda claimed=claimed: claimed.exists() or command.has_ended())
        endless = RunFolder(flower / "endless-seed0")
        command.until(lambda: len(endless.rows("rounds")) > 1 or command.has_ended())
        next(p for p in command.survivors() if "ClientAppActor" in p.cmdline()[0]).kill()
        output = command.finish(1)
    assert "endless-seed0: failed: a simulation worker died" in output
    assert "broken-seed0: failed: model: own:broken: RuntimeError: no such layer" in output
    assert "Traceback" in (flower / "broken-seed0" / "flwr.log").read_text()
    modes = ("fedavg", "asynchronous", "consensus", "parameter-server", "private", "local")
    for mode in (*modes, "centralized"):
        one, two = (out / f"{mode}-seed0" for out in (flower, local))
        assert same_results(one, two), mode
        trained = 0 if mode == "centralized" else 3
        assert table(one, "rounds").nodes_trained.tolist() == [0] + [trained] * 4, mode


def test_flower_is_not_left_to_start_a_simulation_again_and_again():
    engine, started = FlowerEngine(load_config({}), nodes=2), iter([{7}, {7}, {7, 8}, {8, 9}])
    engine._superlink = SimpleNamespace(simulations=lambda: next(started))
    for _ in range(3):
        engine.check_start()
    with pytest.raises(FederationError, match=r"cores busy; .*engine=local"):
        engine.check_start()
