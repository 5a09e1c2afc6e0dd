import re
import tomllib
from pathlib import Path

import pytest

from fl_app.config import CHANGEABLE, INCIDENTAL, KEYS, UNREPORTED, Config, keys_with, load_config
from fl_app.config.types import Flag, shown
from fl_app.experiment import Experiment
from fl_app.server import bundle
from tests.support import ROOT
from thinwire.cli import settings_page
from thinwire_link.common.errors import InputError

REGENERATE = "run: python -m thinwire.cli.settings_page"

INTERNAL = {"example", "start-model", "start-version", "launcher-dir", "pooled-range"}


def test_pyproject_has_every_default_and_the_same_components():
    text = (ROOT / "pyproject.toml").read_text()
    assert text == settings_page.with_defaults(text), REGENERATE
    app = tomllib.loads(text)["tool"]["flwr"]["app"]
    assert app["config"] == Config().as_run_config()
    assert app["components"] == bundle.COMPONENTS


def test_the_manual_has_every_key_with_its_default():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert page == settings_page.page(), REGENERATE
    rows = re.findall(r"^\| `([a-z-]+)` \| (?:`(.*?)` )?\|", page, re.MULTILINE)
    assert sorted(key for key, _ in rows) == sorted(set(KEYS) - INTERNAL)
    assert load_config(dict(rows)) == load_config({})
    assert "| `num-server-rounds` | `30` | The most rounds to run. |\n" in page
    assert "may change when a run is resumed: `num-server-rounds`, `round-timeout`," in page


def test_the_lists_of_keys_follow_from_the_declarations():
    assert set(CHANGEABLE) == {
        *("num-server-rounds", "round-timeout", "join-timeout", "quorum", "checkpoint-share"),
        *("output-dir", "base-dir", "resume", "federation", "ray-address", "dataset", "shards"),
        *("label", "engine", *INTERNAL, "test-dataset", "tensorboard"),
        *("compression", "uplink", "downlink"),
    }
    assert set(INCIDENTAL) == {
        *("seed", "label", "output-dir", "base-dir", "resume", "checkpoint-share"),
        *("ray-address", "round-timeout", "join-timeout", "engine", *INTERNAL, "tensorboard"),
    }
    assert set(UNREPORTED) == {"output-dir", "base-dir", "label", "engine", *INTERNAL}
    assert set(keys_with(Flag.DEALING)) == {
        *("dataset", "input-scaling", "partition", "shards", "shared-indices", "shared-per-class"),
        *("noisy-nodes", "validation-fraction", "task", "test-dataset", "test-fraction"),
        *("target", "features", "ignore", "window", "stride", "horizon", "sequence"),
        *("time", "missing"),
    }


@pytest.mark.parametrize(
    ("given", "stored", "horizons"),
    [(0, 0, ()), ("6", 6, (6,)), ([6], 6, (6,)), ("6, 1,2", "1,2,6", (1, 2, 6))],
)
def test_one_horizon_is_a_number_and_several_are_text(given, stored, horizons):
    config = load_config({"horizon": given})
    assert (config.horizon, config.data_options().horizons) == (stored, horizons)


@pytest.mark.parametrize("given", [-1, 1.5, True, "", "0,1", 2**31])
def test_what_is_no_horizon_is_refused(given):
    with pytest.raises(InputError, match=r"^horizon: "):
        load_config({"horizon": given})


def test_files_stay_apart_where_the_partition_deals_them_out():
    partitions = ("files", "groups(key=file)", "iid")
    apart = [load_config({"partition": text}).data_options().files_apart for text in partitions]
    assert apart == [True, True, False]


def test_an_internal_key_is_never_suggested():
    with pytest.raises(InputError) as refusal:
        load_config({"launcher-di": "x"})
    assert "launcher-dir" not in str(refusal.value)


@pytest.mark.parametrize("remote", ["ray-address", "federation"])
def test_the_local_engine_stays_on_one_machine(remote):
    assert load_config({"engine": "flower", remote: "x"}).engine == "flower"
    with pytest.raises(InputError, match=r"^engine: it needs the value flower or auto"):
        load_config({"engine": "local", remote: "x"})


def test_every_default_reads_the_same_in_capitals_and_between_spaces():
    clean = load_config({})
    for key, value in clean.as_run_config().items():
        name, bracket, options = shown(value).partition("(")
        if key not in ("base-dir", "dataset"):  # Paths keep their case.
            assert load_config({key: f" {name.upper()}{bracket}{options}\t"}) == clean, key
    assert load_config({"dataset": " DIGITS "}).data_source == "digits"


def test_other_choices_do_too_but_paths_and_modules_keep_their_case():
    clean = {"strategy": "consensus", "uplink": "topk(k=5)", "gradient-exchange": "on"}
    typed = {"strategy": "Consensus ", "uplink": " TopK (k=5)", "gradient-exchange": " TRUE"}
    assert load_config(typed) == load_config(clean)
    own = {"topology": "My/Graph.CSV", "schedule": "strategies.scheduling.schedules:Window"}
    assert own.items() <= load_config(own).as_run_config().items()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("uplink", "uniform(bits=0)", r"uniform\(bits=0\): bits: should be greater"),
        ("downlink", "zip", "unknown name 'zip'"),
        ("batch_size", 5, "unknown key; did you mean 'batch-size'"),
        ("batch-size", 0, "should be greater than or equal to 1, not 0"),
        ("batch-size", True, "should be a number"),
        ("seed", "1.5", "should be a valid integer"),
        ("fraction-train", 0, "should be greater than 0"),
        ("target-accuracy", 90, "should be less than or equal to 1"),
        ("learning-rate", "0,05", "should be auto or a number from 0, not '0,05'"),
        ("learning-rate", "nan", "should be auto or"),
        ("error-feedback", 2, "should be auto, on, off or a weight from 0 to 1"),
        ("model", "cnn_small", "did you mean 'cnn-small'"),
        ("optimizer", "adam(lr=1)", "adam takes beta_1"),
        ("strategy", "gossip", "unknown name 'gossip'; choose from centralized, consensus"),
        ("node-evaluation", "clases", "should be all, none or some of"),
    ],
)
def test_an_error_names_the_key(key, value, message):
    with pytest.raises(InputError, match=f"^{key}: .*{message}"):
        load_config({key: value})


def test_all_errors_come_at_once():
    with pytest.raises(InputError, match=r"seed: .*\nuplink: "):
        load_config({"seed": -1, "uplink": "x"})


def test_shards_and_a_partition_exclude_each_other():
    with pytest.raises(InputError, match="shards: it takes the place of partition"):
        load_config({"shards": "here", "partition": "blocks"})


def test_text_is_typed_by_its_key():
    typed = {"seed": "3", "rebalance": "on", "error-feedback": "0.5", "learning-rate": "1e-3"}
    config = load_config(typed)
    assert (config.seed, config.rebalance, config.error_feedback, config.learning_rate) == (
        3,
        True,
        0.5,
        1e-3,
    )
    assert load_config({"error-feedback": False}).error_feedback == "off"
    assert load_config({"node-evaluation": ["classes", "self"]}).evaluations == ["self", "classes"]
    assert load_config(config.as_run_config()) == config


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, ("sgd", 0.05)),
        ({"optimizer": "Adam"}, ("adam", 0.001)),
        ({"task": "reconstruction"}, ("adam", 0.001)),
        ({"task": "reconstruction", "learning-rate": 0.005}, ("adam", 0.005)),
        ({"task": "reconstruction", "learning-rate": 0.1}, ("sgd", 0.1)),
        ({"task": "reconstruction", "optimizer": "sgd"}, ("sgd", 0.05)),
    ],
)
def test_the_task_chooses_the_optimizer_and_its_rate_unless_the_user_does(settings, chosen):
    assert Experiment(load_config(settings)).optimizer == chosen


def test_paths_start_where_the_user_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config({"dataset": "a.npz", "shared-indices": ["b.npy", "~/c.npy"]})
    monkeypatch.chdir("/")
    config = load_config(config.as_run_config())
    assert config.data_source == str(tmp_path / "a.npz")
    assert config.shared_files == [tmp_path / "b.npy", Path.home() / "c.npy"]
