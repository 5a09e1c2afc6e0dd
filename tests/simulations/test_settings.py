import pytest

from simulations.settings import gather, read_file
from simulations.sweep_file import Sweep
from tests.support import ROOT
from thinwire.cli import parse_overrides
from thinwire_link.common.errors import InputError


def test_the_command_line_wins_over_a_file_as_windows_saves_it(tmp_path):
    file = tmp_path / "run.toml"
    file.write_bytes(b'\xef\xbb\xbfnodes = 3\r\nseed = 1\r\nbatch-size = 7\r\nshards = "old"\r\n')
    overrides = parse_overrides(["seed=2", "partition=dirichlet(alpha=0.1)", "dataset=2024"])
    config, nodes = gather(file, overrides, None)
    assert (nodes, config.seed, config.batch_size, config.dataset) == (3, 2, 7, "2024")
    assert (config.shards, config.partition) == ("", "dirichlet(alpha=0.1)")
    assert gather(file, overrides, 5)[1] == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"dataset = digits", "run.toml: .*line 1.*straight quotes"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"nodes = 0", "nodes: should be a whole number"),
        (b"[run]\nseed = 1", "run: unknown key"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        gather(tmp_path / "run.toml", {}, None)


@pytest.mark.parametrize("file", sorted((ROOT / "simulations" / "experiments").iterdir()), ids=str)
def test_the_experiment_files_are_valid(file):
    (config := gather(file, {}, 10)[0]).refuse_ignored()
    assert config.strategy == read_file(file).get("strategy", "fedavg")


def configs(sweep):
    return [gather(None, run.settings, 10)[0] for run in sweep.runs()]


def test_no_sweep_file_has_a_setting_that_is_ignored():
    files = [f for f in (ROOT / "simulations" / "sweeps").rglob("*.toml") if f.stem != "nncodec"]
    assert files
    for config in (config for file in files for config in configs(Sweep.read(file))):
        config.refuse_ignored()


def test_a_sweep_gives_a_shared_setting_only_to_the_runs_that_it_applies_to():
    base = {"asynchronous": True, "buffer-size": 3, "balance-speeds": False, "topology": "line"}
    grid = {"strategy": ["parameter-server", "fedavg"]}
    found = configs(Sweep.of({"base": base, "grid": grid}))
    assert [(c.asynchronous, c.buffer_size, c.balance_speeds, c.unused) for c in found] == [
        (True, 3, False, ["topology"]),
        (False, 1, True, ["topology"]),
    ]
    crossed = configs(Sweep.of({"grid": {"uplink": ["none", "sign"], "error-feedback": ["on"]}}))
    assert [config.error_feedback for config in crossed] == ["auto", "on"]


@pytest.mark.parametrize(
    ("sweep", "key"),
    [
        ({"base": {"clip-mode": "global"}, "grid": {"uplink": ["none", "sign"]}}, "clip-mode"),
        (
            {"variants": [{"clip-mode": "global"}, {"clip-mode": "global", "clip-norm": 1}]},
            "clip-mode",
        ),
        (
            {"grid": {"strategy": ["fedavg", "parameter-server"], "asynchronous": [True]}},
            "asynchronous",
        ),
        ({"base": {"launcher-dir": "x"}}, "launcher-dir"),
    ],
)
def test_a_sweep_refuses_a_setting_that_applies_nowhere_or_that_a_variant_asks_for(sweep, key):
    with pytest.raises(InputError, match=f"^{key}: it "):
        configs(Sweep.of(sweep))[0].refuse_ignored()
