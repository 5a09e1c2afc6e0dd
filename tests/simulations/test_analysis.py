import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fl_app.run_folder import RunFolder
from simulations import analysis
from simulations.analysis.tables import as_latex, caption
from tests.simulations.folders import made_up
from thinwire.cli import main
from thinwire_link.common.errors import InputError


@pytest.fixture
def folder(tmp_path):
    made_up(tmp_path / "a0", [0.1, 0.5, 0.8, 0.9], seed=0, uplink="sign")
    made_up(tmp_path / "a1", [0.1, 0.8, 0.6, 0.7], seed=1, uplink="sign")
    made_up(tmp_path / "a2", [0.1, 0.0], seed=2, uplink="sign", status="failed")
    made_up(tmp_path / "deep" / "b0", [0.1, None, None, 0.6], sent=1000)
    return tmp_path


def test_means_and_error_bars_are_of_the_finished_runs(folder):
    runs = analysis.load(folder, folder / "a0")
    summary = analysis.summarize(runs)
    assert list(summary.index) == ["uplink=sign", "uplink=none"]
    sign = summary.loc["uplink=sign"]
    assert (sign.n, sign.left_out, sign.error_bar, sign.bytes, sign.ratio) == (2, 1, "sd", 600, 10)
    assert (sign.accuracy, sign.accuracy_error) == pytest.approx((0.8, 0.02**0.5))
    assert analysis.summarize(runs, error="sem").accuracy_error.iloc[0] == pytest.approx(0.1)
    assert analysis.summarize(runs, last=2).accuracy.tolist() == pytest.approx([0.75, 0.6])
    assert np.isnan(summary.accuracy_error.iloc[1])
    assert summary.best_for_bytes.tolist() == [True, False]
    assert runs.left_out[["run", "run_status"]].to_numpy().tolist() == [["a2", "failed"]]


def test_a_target_that_is_not_reached_stays_that(folder):
    runs = analysis.load(folder)
    summary = analysis.summarize(runs, target=0.8)
    costs = [f"{cost}_to_target" for cost in ("rounds", "bytes", "simulated_seconds", "joules")]
    assert summary[costs].iloc[0].tolist() == [1.5, 300, 3, 7.5]
    assert summary[costs].iloc[1].isna().all()
    harder = analysis.summarize(runs, target=0.9)
    assert analysis.presented(harder)["rounds to target"].tolist() == [
        "not reached by 1 of 2",
        "not reached",
    ]
    analysis.write_table(harder, folder / "table.csv")
    assert pd.read_csv(folder / "table.csv").bytes_to_target.tolist() == ["not reached"] * 2


def test_a_runs_own_target_is_the_default(tmp_path):
    made_up(tmp_path / "met", [0.1, 0.5, 0.6], label="met", target={"reached": True, "rounds": 2})
    made_up(
        tmp_path / "missed", [0.1, 0.5], label="missed", target={"reached": False, "rounds": None}
    )
    made_up(tmp_path / "none", [0.1, 0.5], label="none")
    table = analysis.presented(analysis.summarize(analysis.load(tmp_path)))
    assert table["rounds to target"].tolist() == ["2.00", "not reached", ""]


def test_a_run_that_is_going_gives_its_complete_rounds_with_its_settings(tmp_path):
    made_up(
        path := tmp_path / "run", [0.1, 0.2], status="running", classes=("=1+1", "NA"), batch_size=7
    )
    for table, text in (("rounds", "2,0.3"), ("nodes", "2,0,trained\n")):
        with (path / f"{table}.csv").open("a") as file:
            file.write(text)
    runs = analysis.load(path)
    assert runs.rounds[["round", "total_bytes", "batch_size"]].to_numpy().tolist() == [
        [0, 0, 7],
        [1, 200, 7],
    ]
    assert set(runs.nodes["round"]) == {1}
    assert set(runs.classes.name) == set(runs.shards.name) == {"=1+1", "NA"}
    assert analysis.summarize(runs).n.tolist() == [0]


def test_a_folder_of_the_first_format_loads_without_the_later_columns(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "status": "finished", "config": {"seed": 3}}')
    (tmp_path / "rounds.csv").write_text(
        "round,accuracy,bytes_up,bytes_down,bytes_peer\n0,0.1,0,0,0\n1,0.5,4,6,0\n"
    )
    row = analysis.summarize(analysis.load(tmp_path)).loc["fedavg"]
    assert (row.accuracy, row.bytes, np.isnan(row.joules)) == (0.5, 10, True)


def test_runs_of_one_label_with_other_settings_are_not_averaged(tmp_path):
    for size in (8, 16):
        made_up(tmp_path / str(size) / "run", [0.1, 0.5], label="mine", batch_size=size)
    runs = analysis.load(tmp_path)
    assert runs.variants == ["mine, batch-size=8", "mine, batch-size=16"]
    assert runs.runs.run.is_unique


def test_names_stay_text_in_csv_and_latex(tmp_path):
    made_up(tmp_path / "run", [0.1, 0.5], label=r"=A1 & 50% \input{x}_$")
    summary = analysis.summarize(analysis.load(tmp_path))
    analysis.write_table(summary, tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv").variant[0].startswith("'=A1")
    assert r"=A1 \& 50\% \textbackslash{}input\{x\}\_\$ & 1 & 50.00 &" in as_latex(summary)


def test_what_is_no_run_is_named(folder, capsys):
    (folder / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no run"):
        analysis.load(folder / "empty")
    (folder / "a0" / "rounds.csv").write_text("round;accuracy\n0;0,1\n")
    assert main(["table", str(folder)]) == 2
    assert "a0/rounds.csv is not as the run wrote it" in capsys.readouterr().err


def edit_info(folder, **changes):
    (folder / "run.json").write_text(json.dumps(RunFolder(folder).info() | changes))


def timed(path, accuracies, seconds, **settings):
    """Make a run that has a start and real times, as those of thinwire do."""
    edit_info(made_up(path, accuracies, **settings), started="2026-01-01T00:00:00+00:00")
    table = path / "rounds.csv"
    pd.read_csv(table).assign(seconds=seconds).to_csv(table, index=False)


def test_a_copy_of_a_folder_is_the_same_run(tmp_path):
    timed(tmp_path / "a", [0.1, 0.5], 0.25)
    timed(tmp_path / "b", [0.1, 0.7], 0.25, seed=1)
    made_up(tmp_path / "untimed", [0.1, 0.9], seed=2)
    for name in ("a", "untimed"):
        shutil.copytree(tmp_path / name, tmp_path / f"{name} copy")
    runs = analysis.load(tmp_path)
    assert runs.runs.run.tolist() == ["a", "b", "untimed"]
    assert analysis.summarize(runs)[["n", "accuracy"]].iloc[0].tolist() == pytest.approx([3, 0.7])


@pytest.mark.parametrize(("status", "kept"), [("finished", "resumed"), ("running", "first")])
def test_a_resumed_copy_replaces_the_run_once_it_has_finished(tmp_path, status, kept):
    timed(tmp_path / "first", [0.1, 0.5], 0.25, num_server_rounds=1)
    timed(tmp_path / "resumed", [0.1, 0.5, 0.8], 0.25, num_server_rounds=2, status=status)
    assert analysis.load(tmp_path).runs.run.tolist() == [kept]


def test_runs_of_one_seed_count_once_if_their_results_are_the_same(tmp_path):
    timed(tmp_path / "a", [0.1, 0.5], 0.25, engine="local", launcher_dir="a")
    timed(tmp_path / "b", [0.1, 0.5], 0.26, engine="flower")
    timed(tmp_path / "c", [0.1, 0.7], 0.27)
    runs = analysis.load(tmp_path)
    summary = analysis.summarize(runs)
    assert (len(runs.runs), summary.n.tolist(), summary.accuracy.tolist()) == (3, [2], [0.6])
    assert "Not counted again: 1 with the seed" in caption(summary)


@pytest.mark.parametrize("reason", ["on_round", "diverged", "unknown"])
def test_a_run_may_have_stopped_early_for_any_reason(tmp_path, reason):
    edit_info(made_up(tmp_path / "run", [0.1, 0.5]), stopped_by=reason, model_round=1)
    assert analysis.summarize(analysis.load(tmp_path)).accuracy.tolist() == [0.5]


@pytest.mark.parametrize("column", ["bytes_down", "accuracy"])
def test_a_cell_that_was_emptied_is_not_passed_over(tmp_path, column):
    table = made_up(tmp_path / "run", [0.1, 0.5]) / "rounds.csv"
    pd.read_csv(table).assign(loss=1, **{column: [0.1, None]}).to_csv(table, index=False)
    with pytest.raises(InputError, match=rf"rounds\.csv .* lacks values of {column}"):
        analysis.load(tmp_path)


REPORT = """
import os, sys
import fl_app.config, matplotlib, numpy, pandas

def state():
    options = pandas.describe_option(_print_desc=False), numpy.get_printoptions()
    return dict(os.environ), list(sys.path), dict(dict.items(matplotlib.rcParams)), options

before = state()
import simulations.analysis, simulations.plots, simulations.report
assert state() == before
from thinwire.cli import main
assert main(sys.argv[1:]) == 0
assert not {"tensorflow", "keras", "ray", "matplotlib.pyplot"} & set(sys.modules)
"""


def test_importing_changes_nothing_global_and_needs_neither_tensorflow_nor_ray(tmp_path):
    run = made_up(tmp_path / "run", [0.1, 0.5], nodes=1)
    (run / "classes.csv").unlink()
    command = [sys.executable, "-c", REPORT, "report", run, "--out", tmp_path / "report.html"]
    subprocess.run(command, check=True)
    assert (tmp_path / "report.html").exists()
