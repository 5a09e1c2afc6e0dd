"""The real command, and real `flwr run`s with a SuperLink and Ray."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
from flwr.cli.build import build_fab_from_disk
from hatchling.builders.wheel import WheelBuilder

from fl_app.run_folder import RunFolder
from fl_app.server import bundle
from simulations.engines.superlink import private_superlink
from tests.commands import PATIENCE, settings
from tests.linear import LINEAR
from tests.support import ROOT, table
from thinwire import ThinwireError, run
from thinwire.cli import main


def test_the_quick_start_from_an_installed_wheel(thinwire, tmp_path):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "--quiet"]
    local = ["--no-deps", "--no-index", "--no-compile"]
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    subprocess.run([*pip, "install", *local, "--target", site, wheel], check=True)
    file = site / "simulations" / "experiments" / "digits.toml"
    installed = {"program": site / "bin" / "thinwire", "PYTHONPATH": str(site)}
    output = thinwire("run", file, "-c", "num-server-rounds=12", **installed).finish(0)
    [folder] = (tmp_path / "runs").iterdir()
    accuracy = table(folder, "rounds").accuracy.iloc[-1]
    assert accuracy > 0.9
    assert f"{accuracy:.2%}" in output
    assert "× fewer" in output
    assert output.rstrip().endswith(str(folder))


ENDLESS = {"model": LINEAR, "num_server_rounds": 9999, "progress": False}


def test_ctrl_c_saves_the_model_and_leaves_no_process(thinwire, tmp_path, capsys):
    """A second command for the same folder is refused meanwhile, and disturbs nothing."""
    pairs = settings("num-server-rounds=9999", "model=own:small")
    command = thinwire("run", "--nodes", 1, "--out", "out", *pairs)
    folder = RunFolder(tmp_path / "out")
    command.until(lambda: len(folder.rows("rounds")) > 3 or command.has_ended())
    assert main(["run", "--resume", str(folder.path)]) == 2
    assert "is still going" in capsys.readouterr().err
    done = len(folder.rows("rounds"))
    command.until(lambda: len(folder.rows("rounds")) > done or command.has_ended())
    os.killpg(command.process.pid, signal.SIGINT)
    assert "Interrupted after" in command.finish(130)
    assert folder.info()["status"] == "interrupted"
    assert folder.info()["model_round"] == len(folder.rows("rounds")) - 1


@pytest.mark.parametrize(
    ("depth", "cause"), [(3, "a simulation worker died"), (2, "ended it for lack of memory")]
)
def test_a_dead_worker_or_server_fails_the_run(depth, cause, tmp_path):
    def kill_one(row):
        us = psutil.Process()
        if row["round"] == 2:
            next(p for p in us.children(True) if p.parents().index(us) == depth - 1).kill()

    with pytest.raises(ThinwireError, match=cause):
        run(nodes=4, workers=2, out=tmp_path, on_round=kill_one, **ENDLESS)
    assert RunFolder(tmp_path).info()["status"] == "failed"


def test_a_failure_inside_the_app_gives_its_cause_and_a_non_zero_exit(tmp_path, capsys):
    assert (
        main(["run", "--nodes", "1", "--out", str(tmp_path), "-c", "model=tests.own:broken"]) == 1
    )
    output = "".join(capsys.readouterr())
    assert "model: tests.own:broken: RuntimeError: no such layer" in output
    assert len(output.splitlines()) <= 4
    assert RunFolder(tmp_path).info()["status"] == "failed"
    assert "Traceback" in (tmp_path / "flwr.log").read_text()


@pytest.mark.flower
def test_a_crash_of_ray_is_a_failure_with_its_cause(thinwire):
    output = thinwire("run", "--nodes", 1, "--engine", "flower", RAY_ADDRESS="no-port").finish(1)
    assert "Invalid address format: no-port" in output


@pytest.mark.flower
def test_no_process_of_flower_outlives_a_killed_command(thinwire):
    command = thinwire("run", "--nodes", 1, "--engine", "flower")
    command.until(lambda: "flower-superexe" in " ".join(map(name_of, command.survivors())))
    command.process.kill()
    command.until(lambda: not command.survivors())
    assert len(command.descendants) > 2


def name_of(process):
    with contextlib.suppress(psutil.Error):
        return process.name()
    return ""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project that a user has left results, shards and a stray script in."""
    for package in bundle.PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for stray in ("results/run.json", "clients/run/run.json", "shards/0/index.npy", "plot.py"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("{}")
    return tmp_path


def test_the_bundle_holds_only_code(checkout):
    names = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(checkout))).namelist()
    code = [path for package in bundle.PACKAGES for path in (ROOT / package).rglob("*.py")]
    expected = {"pyproject.toml", ".info/CONTENT", *(str(path.relative_to(ROOT)) for path in code)}
    assert set(names) == expected


def test_plain_flwr_run_writes_the_same_run_folder(checkout):
    overrides = f"num-server-rounds=2 uplink='float16' base-dir='{checkout}'"
    overrides += " strategy='parameter-server' active-nodes=1 schedule='window' server-step=0.99"
    command = ["flwr", "run", ".", "--stream", "-c", overrides]
    with private_superlink() as superlink:
        subprocess.run(
            command, cwd=checkout, env=superlink.environment, timeout=PATIENCE, check=True
        )
    [folder] = (checkout / "runs").iterdir()
    files = {"run.json", "rounds.csv", "nodes.csv", "classes.csv", "shards.csv", "model.keras"}
    assert {path.name for path in folder.iterdir()} == {
        *files,
        "task.json",
        "confusion.csv",
        "checkpoint",
    }
    assert RunFolder(folder).info()["status"] == "finished"
    assert table(folder, "nodes").status.tolist() == ["trained", "idle", "idle", "trained"]


@pytest.mark.flower
def test_a_separate_flower_app_is_compressed_by_two_lines_without_tensorflow(tmp_path):
    app = shutil.copytree(ROOT / "examples" / "flower_app", tmp_path / "app")
    for absent in ("tensorflow", "keras"):
        (app / f"{absent}.py").write_text("raise ModuleNotFoundError('not installed')")
    command = ["flwr", "run", ".", "--stream", "-c", "strategy='fedadam' rounds=12"]
    with private_superlink() as superlink:
        done = subprocess.run(
            command, cwd=app, env=superlink.environment, timeout=PATIENCE, capture_output=True
        )
    log = (done.stdout + done.stderr).decode()
    found = re.search(r"(\d+) bytes up, (\d+) bytes down.*Accuracy: ([\d.]+)", log, re.DOTALL)
    assert found, log
    model, messages = 4 * (65 * 256 + 257 * 10), 2 * 12
    assert 0.8 < int(found[1]) / (messages * model / 100) <= 1
    first = int(found[2]) - messages * model / 100  # About 3 of 32 bits, to each of two nodes.
    assert 2 * model / 16 < first < 2 * model / 7
    assert float(found[3]) > 0.9
