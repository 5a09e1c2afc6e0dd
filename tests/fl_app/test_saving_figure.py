"""`bytes_uncompressed`, from which the summary prints its saving, against a second real run."""

import pytest

from tests.linear import LINEAR
from tests.support import run_app, table

COMMON = {"model": LINEAR, "local_steps": 1, "node_evaluation": "none"}
COMMON |= {"num_server_rounds": 8, "evaluate_every": 0}
SERVER = {"strategy": "parameter-server"}
SLOW = {**SERVER, "asynchronous": True, "node_speeds": "1,1,1,1,0.1"}
MODES = {
    "fedavg": {"active_nodes": 2, "drop_out_rate": 0.2},
    "delayed": {**SERVER, "delayed_nodes": 1, "delay_rounds": 2},
    "a full buffer": {**SLOW, "buffer_size": 5},
    "a thin link": {**SLOW, "buffer_size": 5, "link_profile": "2g", "drop_out_rate": 0.1},
    "compensated": {**SLOW, "buffer_size": 2, "delay_compensation": 0.3, "link_profile": "3g"},
    "frozen": {**SLOW, "buffer_size": 2, "link_profile": "2g", "model": "tests.own:partly_frozen"},
    "consensus": {"strategy": "consensus", "active_nodes": 4, "max_lag": 1, "message_loss": 0.2},
    "gradients": {"strategy": "consensus", "gradient_exchange": "on", "num_server_rounds": 4},
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_it_is_what_the_same_run_sends_uncompressed(mode, tmp_path):
    run_app(tmp_path / "plain", 5, **COMMON | mode)
    run_app(tmp_path / "coded", 5, uplink="topk(k=20)", downlink="topk(k=20)", **COMMON | mode)
    sent = table(tmp_path / "plain", "rounds")[["bytes_up", "bytes_down", "bytes_peer"]]
    assert table(tmp_path / "coded", "rounds").bytes_uncompressed.sum() == sent.to_numpy().sum()
