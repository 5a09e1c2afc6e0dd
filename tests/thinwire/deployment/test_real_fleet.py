"""The commands of the manual's page on a fleet, with a real server and one real device."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd

from simulations.engines.superlink import free_ports
from tests.fl_app.deployment.test_versions import weather
from tests.support import ROOT
from tests.test_manual import BLOCK, commands
from tests.thinwire.deployment.test_real_federation import printed_by

WITHOUT_TENSORFLOW = """
import sys, thinwire
print(thinwire.load("lite").predict("log.csv", last=1).temp[0], "tensorflow" in sys.modules)
"""


def test_the_page_on_a_fleet_runs(thinwire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    year = weather(0, 900)
    year["temp"] = 10 + 5 * np.sin(year.index / 9)  # No day is like the one before.
    year[:300].to_csv("example.csv", index=False)
    year[:400].to_csv("log.csv", index=False)
    page = (ROOT / "docs/fleet.md").read_text()
    page = page.replace("laptop.local --nodes 3", f"127.0.0.1:{free_ports(1)[0]} --nodes 1")
    lines = [line for kind, text in BLOCK.findall(page) if kind == "sh" for line in commands(text)]
    assert f"/bin/{lines[7]}\n" in page  # The timer runs the nightly command.
    printed = {}
    for line in lines:
        command, *words = shlex.split(line, comments=True)[1:]
        if command in ("server", "device"):
            thinwire(command, *words)
            continue
        if "model=latest" in words:
            year[400:].to_csv("log.csv", mode="a", header=False, index=False)
        printed.setdefault(command, []).append(printed_by(command, *words))

    assert "Version:      2 of default" in printed["run"][1]
    assert "the shared model on 1 of 1 nodes" in printed["run"][1]
    forecast, _, alarm = printed["predict"]
    assert forecast.startswith("time,forecast_time,temp\n2024-01-17 15:00:00,2024-01-17 21:00:00,")
    assert abs(float(forecast.split(",")[-1]) - year.temp[405]) < 1
    assert len(pd.read_csv("forecasts.csv")) == 400 - 23
    assert alarm.startswith("time,error,alarm,cause\n2024-02-07 11:00:00,")
    assert "default 2: mae" in printed["status"][0]
    assert "detector 1: mae" in printed["status"][0]
    assert "Versions of default" in (tmp_path / "fleet.html").read_text()
    assert printed["rollback"] == ["default is rolled back to version 1.\n"]
    listed = json.loads(printed_by("models", "field", "--json"))
    assert [(row["status"], row["devices"]) for row in listed] == [
        ("latest", [0]),
        ("rolled back", []),
        ("latest", [0]),
    ]
    answer = subprocess.check_output(
        [sys.executable, "-P", "-c", WITHOUT_TENSORFLOW], text=True
    ).split()
    assert (abs(float(answer[0]) - 10 - 5 * np.sin(905 / 9)) < 1, answer[1]) == (True, "False")
