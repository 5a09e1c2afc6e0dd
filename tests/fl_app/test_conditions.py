import numpy as np
import pytest
import tomli_w

from clients.faults import drops_out, untrained
from fl_app.config import conditions, load_config
from fl_app.experiment import Experiment
from fl_app.experiment.federated import ServerExperiment
from fl_app.federation.folders import ServerSettings
from simulations.settings import gather, read_file
from strategies.consensus.graphs.network import Network
from strategies.simulated.clock import PROFILES
from tests.support import ROOT
from thinwire.cli import main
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
        ({"uplink-rate": "1 Mbit"}, "uplink-rate: .* has 'mbit'"),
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
        ({**ASYNCHRONOUS, "delayed-nodes": 1}, "delayed-nodes: it needs synchronous rounds"),
        ({**ASYNCHRONOUS, "max-staleness": 1.5}, "max-staleness: should be auto, none or a whole"),
        ({"aggregation": "trimmed-mean(fraction=0.5)"}, "aggregation: .* less than 0.5"),
        ({"drop-out-rate": 1}, "drop-out-rate: should be less than 1"),
        ({"bad-nodes": 6, "noisy-nodes": 5}, r"bad-nodes \+ noisy-nodes: that is 11 nodes"),
    ],
)
def test_an_error_names_the_key(settings, message):
    with pytest.raises(InputError, match=f"^{message}"):
        Experiment(load_config(settings)).check(10)


CONSENSUS, LOCAL, CENTRAL = ({"strategy": name} for name in ("consensus", "local", "centralized"))
IGNORED = [
    # A setting, others under which it is ignored, and others under which it applies.
    ({"balance-speeds": False}, {}, ASYNCHRONOUS),
    ({"arrival-order": "real"}, SERVER, ASYNCHRONOUS),
    ({"mirror-megabytes": 5}, {}, ASYNCHRONOUS),
    ({"quorum": 2}, ASYNCHRONOUS, SERVER),
    ({"quorum": 2}, CONSENSUS, {**CONSENSUS, "federation": "server"}),
    ({"max-copies": 3}, LOCAL, CONSENSUS),
    ({"gradient-step": 0.2}, CONSENSUS, {**CONSENSUS, "gradient-exchange": "on"}),
    ({"gradient-smoothing": 0.5}, {"gradient-exchange": "four-stage"}, {"gradient-exchange": "on"}),
    ({"delay-rounds": 2}, {}, {"delayed-nodes": 1}),
    ({"bad-examples": 9}, {}, {"bad-nodes": 1}),
    ({"clip-mode": "global"}, {}, {"clip-norm": 1}),
    ({"local-epochs": 2}, {"local-steps": 3}, {}),
    ({"learning-rate-decay-steps": 2}, {}, {"learning-rate-decay": 0.9}),
    ({"server-speed": 2}, {}, CENTRAL),
    ({"schedule": "window"}, {**CENTRAL, "active-nodes": 2, "local-steps": 1}, {"active-nodes": 2}),
    ({"schedule": "window"}, {}, {"fraction-train": 0.5}),
    ({"fraction-train": 0.5}, CENTRAL, {**CENTRAL, "local-steps": 1}),
    ({"active-nodes": 2}, {"schedule": "plan.csv"}, {}),
    ({"node-speeds": 2}, CENTRAL, LOCAL),
    ({"link-profile": "2g"}, LOCAL, CENTRAL),
    ({"downlink-rate": 9}, CONSENSUS, {}),
    ({"pue": 2}, CONSENSUS, {**CONSENSUS, "sidelink-bits-per-joule": "none"}),
    ({"sidelink-bits-per-joule": 9}, {}, CONSENSUS),
    ({"error-feedback": "on"}, {}, {"downlink": "sign"}),
    ({"record-rates": True}, CONSENSUS, {}),
    ({"validation-fraction": 0.2}, {}, {"patience": 1}),
]


@pytest.mark.parametrize(("setting", "ignoring", "using"), IGNORED, ids=lambda v: ",".join(v))
def test_a_setting_that_would_be_ignored_is_refused(setting, ignoring, using):
    [key] = setting
    load_config(setting | using).refuse_ignored()
    with pytest.raises(InputError, match=f"^{key}: it needs "):
        Experiment(load_config(setting | ignoring)).check(4)


def test_a_stored_run_with_an_ignored_setting_resumes_with_a_note():
    experiment = Experiment(load_config({"clip-mode": "global", "resume": True, "output-dir": "x"}))
    experiment.check(4)
    assert experiment.notes(4) == ["clip-mode is ignored: it needs a clip-norm"]


def test_a_federation_keeps_its_ignored_settings_but_takes_no_new_ones(tmp_path):
    assert main(["federate", "--nodes", "2", "--server", "localhost", "--out", str(tmp_path)]) == 0
    file = tmp_path / "server" / ServerSettings.FILE
    stored = read_file(file)
    stored["settings"]["balance-speeds"] = False
    file.write_text(tomli_w.dumps(stored))

    def experiment(**given):
        return ServerExperiment(gather(None, {"federation": str(file.parent), **given}, None)[0])

    experiment(strategy="consensus", quorum=2).check(2)
    assert "balance-speeds is ignored: it needs asynchronous=true" in experiment().notes(2)
    with pytest.raises(InputError, match=r"^arrival-order: it needs asynchronous=true$"):
        experiment(**{"arrival-order": "real"}).check(2)


def test_devices_honour_a_quorum_without_a_federations_folder():
    experiment = Experiment(load_config({**CONSENSUS, "quorum": 2}))
    experiment.check(4, deployed=True)
    with pytest.raises(InputError, match=r"^quorum: it is 2, but only 1"):
        experiment.check(1, deployed=True)


@pytest.mark.parametrize(
    "bad",
    [
        {"bad-nodes": 5001},
        {"node-speeds": "1,1,2"},
        {"clip-mode": "global"},
        {"peer-links": "direct"},
        {"topology": "absent.csv"},
    ],
    ids=str,
)
def test_cheap_checks_come_before_the_survey_and_the_shards(bad, monkeypatch):
    for slow in ((Network, "survey"), (Experiment, "plan")):
        monkeypatch.setattr(*slow, lambda *_: pytest.fail("a slow check came first"))
    with pytest.raises(InputError, match=f"^{next(iter(bad))}"):
        Experiment(load_config({**CONSENSUS, "topology": "random", **bad})).check(5000)


def test_the_graph_is_surveyed_once(monkeypatch):
    rounds, built = [], Network._built
    monkeypatch.setattr(Network, "_built", lambda *a: rounds.append(a[1]) or built(*a))
    experiment = Experiment(load_config({**CONSENSUS, "topology": "random"}))
    experiment.check(4), experiment.notes(4), experiment.network(4).survey(30)
    assert rounds == list(range(1, 31))


def test_notes_say_how_long_an_asynchronous_run_is_and_when_a_defence_is_idle():
    config = load_config({**ASYNCHRONOUS, "buffer-size": 4, "aggregation": "trimmed-mean"})
    assert conditions.notes(config, 10) == [
        "the run has 120 updates, as many as 12 synchronous rounds",
        "trimmed-mean leaves out none of 4 models",
    ]


def test_a_note_names_the_settings_that_the_strategy_does_not_use():
    config = load_config({"strategy": "local", "uplink": "sign", "topology": "line"})
    assert conditions.notes(config, 4) == ["strategy=local does not use topology, uplink"]
    assert load_config({**CENTRAL, "node-evaluation": "self"}).unused == ["node-evaluation"]
    assert load_config({**CENTRAL, "node-evaluation": "none"}).unused == []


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
