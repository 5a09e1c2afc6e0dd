"""`compression=auto` in the real apps: its settings, resuming, devices, and the summary."""

import pytest

from fl_app.config import load_config
from fl_app.run_folder import RunFolder
from simulations import analysis, plots
from simulations.settings import gather_resumed, overlaid
from tests.fl_app.deployment.devices import Lab
from tests.fl_app.test_resume import kill
from tests.linear import LINEAR
from tests.support import run_app, same_results, table
from thinwire.summary import print_summary
from thinwire_link.common.errors import InputError

RUN = {"model": LINEAR, "num_server_rounds": 8, "checkpoint_share": 1, "node_evaluation": "none"}
MODES = {
    "fedavg": {},
    "some nodes": {"fraction_train": 0.25},
    "asynchronous": {"strategy": "parameter-server", "asynchronous": True, "buffer_size": 2},
    "consensus": {"strategy": "consensus"},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def summary_of(folder, capsys):
    capsys.readouterr()
    print_summary(RunFolder(folder))
    return " ".join(capsys.readouterr().out.split())


def test_compression_sets_both_links_and_each_overrides_it():
    assert load_config({}).codecs == {"uplink": "none", "downlink": "none"}
    config = load_config({"compression": "Auto", "downlink": "none"})
    assert config.codecs == {"uplink": "auto", "downlink": "none"}
    assert load_config(config.as_run_config()) == config
    assert not load_config({"compression": "auto", "strategy": "consensus"}).unused
    with pytest.raises(InputError, match=r"^compression: [^\n]*$"):
        load_config({"compression": "auto(ratio=3)"})


def test_compression_displaces_a_files_codecs_only_if_it_would_have_no_effect():
    def codecs(**below):
        return tuple(load_config(overlaid(below, {"compression": "auto"})).codecs.values())

    assert codecs(uplink="sign", downlink="sign") == ("auto", "auto")
    assert codecs(downlink="sign") == ("auto", "sign")


@every_mode
def test_it_scores_as_the_uncompressed_run_and_resumes_bit_for_bit(mode, tmp_path, capsys):
    settings = RUN | mode | {"compression": "auto"}
    run_app(tmp_path / "plain", **RUN | mode)
    run_app(tmp_path / "whole", **settings)
    kill(tmp_path / "cut", 5, **settings)
    run_app(tmp_path / "cut", resume=True, **settings)
    assert same_results(tmp_path / "whole", tmp_path / "cut")
    plain = table(tmp_path / "plain", "rounds")
    rounds = table(tmp_path / "whole", "rounds")
    assert rounds.loss.iloc[-1] < 1.05 * plain.loss.iloc[-1]
    assert plain.budget_bytes.isna().all()
    assert rounds.budget_bytes[1:].between(50, 650).all()
    assert "Held back" not in summary_of(tmp_path / "whole", capsys)


@every_mode
@pytest.mark.parametrize(
    ("before", "after"),
    [("none", "auto"), ("budget(bytes=60)", "auto"), ("auto", "uniform(bits=8)"), ("auto", "none")],
)
def test_a_resume_may_change_the_compression(before, after, mode, tmp_path):
    run_app(tmp_path, compression=before, **RUN | mode | {"num_server_rounds": 3})
    config, nodes = gather_resumed(tmp_path, {"compression": after, "num-server-rounds": 9})
    run_app(tmp_path, nodes, **{k: v for k, v in config.as_run_config().items() if k != "nodes"})
    rounds = table(tmp_path, "rounds")
    assert rounds.loss[9] < rounds.loss[3]
    assert rounds.budget_bytes.notna()[9] == (after == "auto")
    assert f"up to round 3, the uplink was {before}" in RunFolder(tmp_path).info()["notes"]
    if before.startswith("budget"):
        assert not table(tmp_path, "nodes").resent.any()


def test_a_resume_cannot_change_to_summable(tmp_path):
    run_app(tmp_path, **RUN | {"num_server_rounds": 1})
    with pytest.raises(InputError, match="to or from summable"):
        run_app(tmp_path, resume=True, compression="summable", **RUN)


@pytest.mark.parametrize("strategy", ["fedavg", "consensus"])
@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("budget(bytes=70)", "the fixed budget; use compression=auto"),
        ("auto(max_bytes=70)", "max_"),
    ],
)
def test_the_summary_says_what_holds_a_run_back(text, advice, strategy, tmp_path, capsys):
    run_app(tmp_path, compression=text, strategy=strategy, **RUN)
    assert table(tmp_path, "rounds").budget_bytes.max() <= 70
    assert f"Held back: by {advice}" in summary_of(tmp_path, capsys)
    [line] = plots.budget(analysis.load(tmp_path)).axes[0].lines
    assert list(line.get_ydata()) == list(table(tmp_path, "rounds").budget_bytes[1:])


@pytest.mark.parametrize("strategy", ["fedavg", "consensus"])
def test_one_devices_allowance_limits_all_that_it_sends_and_gets(strategy, tmp_path, capsys):
    lab = Lab(tmp_path)
    lab.federate(3, "-c", f"strategy={strategy}")
    with (lab.folder / "device1" / "device.toml").open("a") as file:
        file.write("\nmonthly-megabytes = 0.05\n")
    (lab.folder / "device1" / "state").mkdir(exist_ok=True)
    usage = '{"month": "2026-12", "bytes": 12500}'
    (lab.folder / "device1" / "state" / "usage.json").write_text(usage)
    relay = {"peer_links": "relay"} if strategy == "consensus" else {}
    nodes = lab(3, compression="auto", num_server_rounds=5, **relay)
    # 5,000 bytes are usable: 300 in each round beside the link's own, for two frames.
    own = nodes[nodes.node == 1]
    assert 100 < (own.bytes_up + own.bytes_down + own.bytes_peer).max() <= 300 / 1.15
    assert "Held back: by a device's monthly-megabytes" in summary_of(tmp_path / "run", capsys)


def test_a_private_run_steers_by_its_noised_updates(tmp_path):
    private = {"model": "tests.own:small", "local_steps": 2, "privacy": "dp-sgd(noise=seed)"}
    run_app(tmp_path / "plain", 2, **private)
    run_app(tmp_path / "auto", 2, compression="auto", **private)
    plain, auto = (table(tmp_path / name, "rounds") for name in ("plain", "auto"))
    assert auto.simulated_epsilon.equals(plain.simulated_epsilon)
    assert auto.bytes_up.sum() < plain.bytes_up.sum() / 7


def test_the_saving_on_devices_is_that_of_what_the_link_carried(tmp_path, capsys):
    run_app(tmp_path, compression="auto", **RUN | {"num_server_rounds": 2})
    rounds = table(tmp_path, "rounds").assign(link_bytes=[0, 10_000, 10_000])
    rounds.to_csv(tmp_path / "rounds.csv", index=False)
    summary = summary_of(tmp_path, capsys)
    assert summary.index("On the link: 20.0 kB") < summary.index("Payload:")
    assert summary.count("× fewer") == 1
    assert f" {rounds.bytes_uncompressed.sum() / 20_000:.2f}× fewer" in summary


def test_a_run_that_does_not_beat_its_baseline_is_best_at_nothing(tmp_path):
    run_app(tmp_path / "learns", **RUN)
    run_app(tmp_path / "idles", compression="budget(bytes=60)", learning_rate=1e-9, **RUN)
    summary = analysis.summarize(analysis.load(tmp_path)).sort_values("bytes")
    assert summary.best_for_bytes.tolist() == [False, True]
