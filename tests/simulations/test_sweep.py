import shutil

import pytest

from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.run_folder import RunFolder
from simulations.settings import gather
from simulations.sweep_file import Sweep
from tests.linear import LINEAR
from tests.support import ROOT, run_app, same_results
from thinwire.cli import main
from thinwire_link.common.errors import InputError

SWEEPS = sorted((ROOT / "simulations" / "sweeps").rglob("*.toml"))


def test_variants_the_grid_and_the_seeds_multiply():
    variants = [{"name": "Mine", "partition": "blocks"}, {"asynchronous": True}]
    values = {"nodes": 3, "seeds": [4, 5], "base": {"shards": "x", "batch-size": 1}}
    runs = Sweep.of(values | {"variants": variants, "grid": {"uplink": ["none", "sign"]}}).runs(
        {"batch-size": 2}
    )
    assert len({run.name for run in runs}) == 8
    own = {"partition": "blocks", "uplink": "sign", "seed": 4, "label": "Mine, uplink=sign"}
    assert (runs[1].name, runs[1].settings) == (
        "mine-uplink-sign-seed4",
        {"nodes": 3, "batch-size": 2} | own,
    )
    assert runs[2].settings["label"] == "asynchronous=true, uplink=none"


def test_tied_keys_in_the_base_give_way_to_single_ones(tmp_path):
    (tmp_path / "under.toml").write_text('uplink = "none"\nbatch-size = 7')
    (tmp_path / "s.toml").write_text('extends = "under.toml"\n[base]\n"uplink, downlink" = "sign"')
    [run] = Sweep.read(tmp_path / "s.toml").runs({"downlink": "qsgd"})
    wanted = {"uplink": "sign", "downlink": "qsgd", "batch-size": 7}
    assert {key: run.settings[key] for key in wanted} == wanted


def test_any_name_gets_a_plain_folder_of_its_own():
    names = ["../up", "UP", "up", "é", "ü", "x" * 300, "<b>"]
    folders = [
        run.name for run in Sweep.of({"variants": [{"name": name} for name in names]}).runs()
    ]
    assert len(set(folders)) == len(names)
    assert all(name[0].isalnum() and "/" not in name and len(name) < 100 for name in folders)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": 1}, "seed: unknown key; did you mean 'seeds'"),
        ({"dataset": "mnist"}, r"dataset: unknown key; a setting belongs under \[base\]"),
        ({"grid": {"uplink": "sign"}}, "grid: uplink: it needs a list"),
        ({"grid": {"uplink": ["sign", "sign"]}}, "two variants are called 'uplink=sign'"),
        ({"grid": {"seed": [1, 2]}}, "seed: it has no place in a sweep; list them under seeds"),
        ({"grid": {"uplink": ["sign"]}, "variants": [{"uplink": "none"}]}, "both in the grid and"),
        ({"seeds": [1, 1]}, "a seed is given twice"),
        ({"seeds": 3}, "seeds: should be a valid list"),
        ({"grid": {key: list(range(99)) for key in "abcdefg"}}, "the limit is 10000"),
    ],
)
def test_a_malformed_sweep_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        Sweep.of(values).runs()


@pytest.mark.parametrize("file", [f for f in SWEEPS if f.stem != "nncodec"], ids=lambda f: f.stem)
def test_the_sweep_files_have_valid_settings(file):
    assert (
        len(
            {
                gather(None, run.settings, 10)[0].label
                for run in Sweep.read(file).runs({"nodes": 10})
            }
        )
        > 1
    )


def test_every_run_is_checked_before_the_first_starts(tmp_path, capsys):
    grid = 'uplink = ["none", "uniform(bits=0)"]\nactive-nodes = [2, 11]'
    (tmp_path / "sweep.toml").write_text(f"seeds = [0, 1]\n[grid]\n{grid}")
    assert main(["sweep", str(tmp_path / "sweep.toml"), "--out", str(tmp_path / "out")]) == 2
    errors = capsys.readouterr().err
    assert "uplink-none-active-nodes-11-seed0 and 1 more: active-nodes: it is 11" in errors
    assert "and 3 more: uplink: uniform(bits=0)" in errors
    assert not (tmp_path / "out").exists()


SWEEP = f"""
nodes = 3
[base]
model = "{LINEAR}"
num-server-rounds = 4
uplink = "topk(k=50)"
checkpoint-share = 1
[[variants]]
name = "asynchronous"
strategy = "parameter-server"
asynchronous = true
[[variants]]
name = "[red]broken"
model = "tests.own:broken"
[[variants]]
name = "cut"
strategy = "consensus"
[[variants]]
name = "done"
"""


def test_a_real_sweep_skips_resumes_and_goes_on_past_a_failure(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.toml").write_text(SWEEP)
    plans = {
        run.settings["label"]: run.settings for run in Sweep.read(tmp_path / "sweep.toml").runs()
    }
    for name in ("asynchronous", "cut"):
        run_app(tmp_path / name, **plans[name])
    run_app(tmp_path / "out/done-seed0", **plans["done"])
    run_app(cut := tmp_path / "out/cut-seed0", **plans["cut"] | {"num-server-rounds": 2})
    RunFolder(cut).update_info(status="interrupted")
    shutil.rmtree(tmp_path / "out/done-seed0/checkpoint")
    done = (tmp_path / "out/done-seed0/run.json").read_bytes()

    assert main(["sweep", "sweep.toml", "--out", "out", "--workers", "1"]) == 1
    output = capsys.readouterr().out
    assert "4 runs, of which 1 are finished" in output
    assert (
        "red-broken-seed0: failed: model: tests.own:broken: RuntimeError: no such layer" in output
    )
    assert "Traceback" in (tmp_path / "out/red-broken-seed0/flwr.log").read_text()
    assert all(
        same_results(tmp_path / n, tmp_path / f"out/{n}-seed0") for n in ("asynchronous", "cut")
    )
    assert (len(RunFolder(cut).info()["resumed"]), Checkpoint(RunFolder(cut)).round) == (1, 4)
    assert (tmp_path / "out/done-seed0/run.json").read_bytes() == done

    assert main(["sweep", "sweep.toml", "--out", "out", "-c", "batch-size=5"]) == 2
    assert "batch-size: the run has 32, and cannot be resumed with 5" in capsys.readouterr().err
