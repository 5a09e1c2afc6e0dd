"""The wrapper around Flower's own strategies, and the mod with no settings."""

import json
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx

from tests.federations import link_of
from tests.support import ROOT, LocalGrid
from thinwire_link import Compressed, CompressionMod, PayloadError
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError
from thinwire_link.protocol import frames
from thinwire_link.protocol.handshake import Handshake

GOAL = np.outer(np.sin(np.arange(60)), np.cos(np.arange(40))).astype(np.float32)


def initial():
    vectors = {"gamma": 1, "beta": 0, "mean": 0, "variance": 1}
    arrays = {name: np.full(3, value, np.float32) for name, value in vectors.items()}
    return records.to_record({"kernel": 0 * GOAL, **arrays, "batches": np.array(0)})


def run(strategy, mods, rounds=6, key="arrays", reply_key=None, prepare=None):
    """Return the last model, the grid, and the models that the nodes were given."""
    app, seen = ClientApp(mods=mods), []

    @app.train()
    def train(message, context):
        weights = records.from_record(message.content[key])
        seen.append(("train", weights, dict(message.content["config"])))
        moved = {
            "kernel": (weights["kernel"] + GOAL) / 2,
            "variance": weights["variance"] * 0.9,
            "batches": weights["batches"] + 3,
        }
        content = {reply_key or key: records.to_record(weights | moved)}
        content["metrics"] = MetricRecord({"num-examples": 1 + context.node_config["partition-id"]})
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        seen.append(("evaluate", records.from_record(message.content[key]), {}))
        return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

    grid = LocalGrid(app, 3)
    if prepare:
        prepare(grid)
    result = strategy.start(grid, initial(), num_rounds=rounds)
    return records.from_record(result.arrays), grid, seen


def sizes(grid):
    contents = [m.content for _, *pair in grid.log for m in pair if m.has_content()]
    return [len(frames.frame_of(content)) for content in contents if frames.LINK in content]


@pytest.mark.parametrize(
    "make", [FedAvg, lambda: FedAdam(eta=0.03, tau=0.01), lambda: FedProx(proximal_mu=0.5)]
)
def test_two_lines_compress_flowers_strategies_and_change_little(make):
    plain, _, _ = run(make(), [])
    strategy = Compressed(make(), "budget(bytes=250)")
    packed, grid, seen = run(strategy, [CompressionMod()])
    assert np.linalg.norm(packed["kernel"] - plain["kernel"]) < 0.1 * np.linalg.norm(
        plain["kernel"]
    )
    np.testing.assert_allclose(packed["variance"], plain["variance"], rtol=1e-5)
    assert (packed["kernel"].dtype, packed["batches"].dtype) == (np.float32, np.int64)
    assert sum(size > 250 for size in sizes(grid)) == 3  # Those with the handshake.
    assert sum(sizes(grid)) == strategy.bytes_up + strategy.bytes_down
    assert not any(message.content.array_records for _, message, _ in grid.log)
    assert np.array_equal(seen[-1][1]["kernel"], packed["kernel"])
    assert seen[0][2]["server-round"] == 1


def test_integers_stay_whole_under_flowers_mean():
    packed, *_ = run(Compressed(FedAvg(), "qsgd(levels=7)"), [CompressionMod()])
    assert packed["batches"] == 6 * 3


@pytest.mark.parametrize(("own", "whole"), [(initial(), 0), (ArrayRecord([GOAL]), 3)])
def test_a_node_that_can_build_the_first_model_is_never_sent_it(own, whole):
    _, grid, _ = run(Compressed(FedAvg(), "topk(k=99)"), [CompressionMod(initial=own)])
    assert sum(size > GOAL.nbytes for size in sizes(grid)) == whole


@pytest.mark.parametrize(
    ("codec", "more"), [("budget(bytes=250)", []), ("topk(k=99)", [frames.OUT_OF_STEP])]
)
def test_a_node_that_forgets_everything_gets_the_handshake_again_within_the_round(codec, more):
    def prepare(grid):
        def forget(shard, message, reply):
            if len(grid.log) == 20:
                grid.context(0).state = RecordDict()
            return reply

        grid.tamper = forget

    strategy = Compressed(FedAvg(), codec)
    _, grid, seen = run(strategy, [CompressionMod()], prepare=prepare)
    assert len(seen) == 6 * 3 * 2
    codes = [reply.error.code for *_, reply in grid.log[20:] if reply.has_error()]
    assert codes == [frames.NEEDS_HANDSHAKE, *more]


def test_the_apps_own_keys_are_kept():
    strategy = Compressed(FedAvg(arrayrecord_key="weights"), "float16")
    packed, *_ = run(strategy, [CompressionMod()], key="weights", reply_key="trained")
    np.testing.assert_allclose(packed["kernel"], GOAL * 63 / 64, atol=1e-3)


def test_a_link_object_leaves_evaluation_alone_unless_asked():
    for evaluation, plain in ((None, 6 * 3), (True, 0)):
        strategy = Compressed(FedAvg(), link_of("sign", "float16"), evaluation=evaluation)
        _, grid, _ = run(strategy, [CompressionMod()])
        assert sum("arrays" in message.content for _, message, _ in grid.log) == plain


def test_a_schedule_learns_the_number_of_rounds():
    strategy = Compressed(FedAvg(), "topk(k=900, final_k=9)")
    _, grid, _ = run(strategy, [CompressionMod()], rounds=3)
    uploads = [
        len(frames.frame_of(r.content)) for *_, r in grid.log[3:] if frames.LINK in r.content
    ]
    assert uploads[-1] < uploads[0] / 2


def test_a_message_with_another_model_passes_as_it_is():
    class Personal(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            own = ArrayRecord({**arrays, "kernel": Array(GOAL)})
            return super().configure_train(server_round, own, config, grid)

    packed, *_ = run(Compressed(Personal(), "none"), [CompressionMod()], rounds=1)
    np.testing.assert_allclose(packed["kernel"], GOAL, atol=1e-6)


def test_a_node_imports_no_codec_on_the_servers_word():
    text = "tests.own:Stochastic(step=0.001)"
    with pytest.raises(FederationError, match="give CompressionMod a Link"):
        run(Compressed(FedAvg(), text), [CompressionMod()], rounds=1)
    packed, *_ = run(Compressed(FedAvg(), text), [CompressionMod(link_of(text, text))])
    np.testing.assert_allclose(packed["kernel"], GOAL * 63 / 64, atol=0.01)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"uplink": "os:system(command='true')"}, "not a built-in codec"),
        ({"layout": {"w": ["object", [2]]}}, "layout"),
        ({"layout": {"w": ["float32", [2**40, 2**40, 0]]}}, "over 1099511627776 values"),
        ({"statistics": [["w", "v"]]}, "no pairs"),
        ({"app_dtypes": {"w": "float64"}}, "wrong size"),
        ({"error_feedback": 7.0}, "error_feedback"),
    ],
)
def test_a_forged_handshake_is_refused(change, problem):
    honest = json.loads(Handshake.of(link_of(), {"w": GOAL}, "arrays").model_dump_json())
    with pytest.raises((PayloadError, InputError), match=problem):
        Handshake.from_bytes(json.dumps(honest | change).encode()).link(None)


def test_a_layout_takes_no_memory_until_its_bytes_arrive():
    huge = {"w": np.broadcast_to(np.float32(0), (2**20, 2**19))}
    handshake = Handshake.of(link_of(), huge, "arrays").to_bytes()
    frame = frames.DownFrame(1, 0, 0, whole=b"\x01\x1b\xdf\x05\xa5", handshake=handshake)
    grid = LocalGrid(ClientApp(mods=[CompressionMod()]), 1)
    grid.app.train()(lambda message, context: pytest.fail("the app was called"))
    content = frames.with_frame(RecordDict({"config": ConfigRecord()}), frame.to_bytes())
    [reply] = grid.send_and_receive([Message(content, *grid.get_node_ids(), "train")])
    assert reply.error.reason == "the payload is cut short"


def test_the_layer_imports_neither_tensorflow_nor_the_rest_of_thinwire():
    code = "import sys, thinwire_link; print(*sys.modules)"
    found = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    modules = set(found.stdout.split())
    assert "thinwire_link.compressed" in modules
    assert not modules & {"tensorflow", "keras", "clients", "fl_app", "simulations", "ray"}
