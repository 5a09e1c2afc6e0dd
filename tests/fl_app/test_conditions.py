import numpy as np
import pytest

from clients.faults import drops_out, untrained
from fl_app.config import conditions, load_config
from fl_app.experiment import Experiment
from strategies.simulated.clock import PROFILES
from tests.support import ROOT
from thinwire_link.common.errors import InputError

SERVER = {"strategy": "parameter-server"}
ASYNCHRONOUS = {**SERVER, "asynchronous": True}


def speeds(text, nodes, seed=0):
    return conditions.clock(load_config({"node-speeds": text, "seed": seed}), nodes).speeds


@pytest.mark.parametrize("text", ["1,0.1", " 1, .1,", "[1, 0.1]", "1 0.1", "1; 1e-1", [1, 0.1]])
def test_a_list_as_people_type_it_repeats(text):
    assert speeds(text, 4) == [1, 0.1, 1, 0.1]


def test_drawn_speeds_derive_from_the_seed():
    drawn = speeds("lognormal(sigma=2, median=3)", 2000)
    assert (np.median(drawn), np.log(drawn).std()) == pytest.approx((3, 2), rel=0.1)
    assert speeds("lognormal", 3) == speeds("lognormal", 3) != speeds("lognormal", 3, seed=1)


def test_a_given_rate_replaces_that_of_the_profile():
    config = load_config({"link-profile": "3G, nb-iot", "uplink-rate": 9600})
    links = conditions.clock(config, 2).connections
    assert [tuple(vars(link).values()) for link in links] == [
        (9600, 1.6e6, 0.15),
        (9600, 26e3, 1.6),
    ]


def test_the_manual_has_every_profile_with_its_figures():
    page = (ROOT / "docs" / "time-and-energy.md").read_text()
    for name, link in PROFILES.items():
        figures = (link.uplink_rate / 1e3, link.downlink_rate / 1e3, link.latency * 1e3)
        assert f"| `{name}` | " + " | ".join(f"{figure:g}" for figure in figures) in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"node-speeds": "1,0"},
            "node-speeds: should be numbers above 0, as in 1,1,0.1, but has '0'",
        ),
        ({"node-speeds": "1;0,5"}, "node-speeds: .* has '0,5'"),
        ({"node-speeds": "1,,2"}, "node-speeds: .* has ''"),
        ({"node-speeds": "fast"}, "node-speeds: unknown name 'fast'"),
        ({"uplink-rate": "1 Mbit"}, "uplink-rate: .* has 'Mbit'"),
        ({"latency": "1,2,3"}, "latency: it has 3 values, but the run has 10 nodes"),
        ({"link-profile": "nbiot"}, "link-profile: .* did you mean 'nb-iot'"),
        ({"active-nodes": 11}, "active-nodes: it is 11, but the run has 10"),
        ({"active-nodes": 2, "fraction-train": 0.5}, "active-nodes: it takes the place of"),
        ({"schedule": "plan.csv"}, "schedule: .*plan.csv: No such file"),
        ({"schedule": "round_robin"}, "schedule: .* did you mean 'round-robin'"),
        ({"asynchronous": True}, "asynchronous: it needs strategy=parameter-server"),
        ({**SERVER, "buffer-size": 3}, "buffer-size: it needs asynchronous=true"),
        ({**SERVER, "hand-over": True}, "hand-over: it needs a target-loss"),
        ({**SERVER, "server-step": 0}, "server-step: should be auto or a number above 0"),
        ({**ASYNCHRONOUS, "aggregation": "median"}, "aggregation: .* buffer-size of 3 or more"),
        ({**ASYNCHRONOUS, "delayed-nodes": 1}, "delayed-nodes: it is for synchronous rounds"),
        ({**ASYNCHRONOUS, "max-staleness": 1.5}, "max-staleness: should be auto, none or a whole"),
        ({"aggregation": "trimmed-mean(fraction=0.5)"}, "aggregation: .* less than 0.5"),
        ({"drop-out-rate": 1}, "drop-out-rate: should be less than 1"),
        ({"bad-nodes": 6, "noisy-nodes": 5}, r"bad-nodes \+ noisy-nodes: that is 11 nodes"),
    ],
)
def test_an_error_names_the_key(settings, message):
    with pytest.raises(InputError, match=f"^{message}"):
        Experiment(load_config(settings)).check(10)


def test_notes_say_how_long_an_asynchronous_run_is_and_when_a_defence_is_idle():
    config = load_config({**ASYNCHRONOUS, "buffer-size": 4, "aggregation": "trimmed-mean"})
    assert conditions.remarks(config, 10) == [
        "the run has 120 updates, as many as 12 synchronous rounds",
        "trimmed-mean leaves out none of 4 models",
    ]


def test_a_note_names_the_settings_that_the_strategy_does_not_use():
    config = load_config({"strategy": "local", "uplink": "sign", "topology": "line"})
    assert conditions.remarks(config, 4) == ["strategy=local does not use uplink, topology"]


def test_a_noisy_node_has_a_tenth_of_its_labels_right_and_the_others_keep_their_shards():
    sound, noisy = (Experiment(load_config({"noisy-nodes": count})) for count in (0, 1))
    first, last = noisy.plan(2).shards
    assert np.mean(last.labels == noisy.data.y_train[last.train]) == pytest.approx(0.1, abs=0.04)
    assert first.train.tolist() == sound.plan(2).shards[0].train.tolist()


@pytest.mark.parametrize("settings", [{"local-epochs": 2}, {"local-steps": 9, "batch-size": 500}])
def test_the_work_is_what_the_batches_hold(settings, rng):
    experiment = Experiment(load_config(settings))
    shard = experiment.plan(10).shards[0]
    assert experiment.work(shard) == sum(
        map(len, experiment.train_config.batches(len(shard.train), rng))
    )


def test_drop_outs_come_at_their_rate():
    dropped = [drops_out(0.3, 0, number, shard) for number in range(200) for shard in range(10)]
    assert np.mean(dropped) == pytest.approx(0.3, abs=0.03)


def test_an_untrained_model_is_new_each_round_and_has_the_initial_values(rng):
    initial = {"w": rng.normal(size=(5, 4)), "kept": np.arange(9)}
    first, second = (untrained(initial, {"kept"}, 0, number, 3) for number in (1, 2))
    assert sorted(first["w"].flat) == sorted(initial["w"].flat)
    assert first["w"].tolist() != second["w"].tolist() != initial["w"].tolist()
    assert first["kept"].tolist() == list(range(9))
