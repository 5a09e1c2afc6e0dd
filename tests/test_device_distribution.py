"""`thinwire-device`: all of the code, with only the dependencies of a device."""

import subprocess
import sys
import tomllib
import zipfile

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.support import ROOT

DEVICE = ROOT / "device"
OWN, MAIN = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (DEVICE, ROOT))
LEFT_OUT = {
    "ai-edge-litert": "ai_edge_litert",
    "jinja2": "jinja2",
    "joblib": "joblib",
    "matplotlib": "matplotlib",
    "scikit-learn": "sklearn",
    "tensorboardX": "tensorboardX",
}
"""The dependencies that a device does not get, with their modules."""
INDIRECT = {"rich", "scipy"}
"""A device's own code imports neither, but other dependencies bring them."""


def requirements(project):
    return {found.name: found for found in map(Requirement, project["dependencies"])}


def code_of_wheel(project, folder):
    [wheel] = WheelBuilder(str(project)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_each_dependency_of_thinwire_is_the_same_or_is_left_out_on_purpose():
    own, main = requirements(OWN), requirements(MAIN)
    assert set(own) == set(main) - set(LEFT_OUT) - INDIRECT
    assert all(found.specifier == main[name].specifier for name, found in own.items())
    assert not any(found.extras for found in own.values())  # flwr[simulation] brings Ray.
    for key in ("version", "requires-python", "scripts"):
        assert OWN[key] == MAIN[key]


def test_its_wheel_has_the_files_of_the_main_wheel(tmp_path):
    assert code_of_wheel(DEVICE, tmp_path) == code_of_wheel(ROOT, tmp_path)


def test_a_devices_modules_import_without_what_is_left_out():
    code = f"""
import sys, unittest.mock
sys.modules["clients.backend"] = unittest.mock.MagicMock()  # TensorFlow is slow to import.
sys.modules.update(dict.fromkeys({["ray", *LEFT_OUT.values()]}))
import thinwire.cli, thinwire.device.program, fl_app.client_app, fl_app.client.peer_node
import clients.data.tables.files, clients.data.brought
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
