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
    "jinja2": "jinja2",
    "joblib": "joblib",
    "matplotlib": "matplotlib",
    "psutil": "psutil",
    "scikit-learn": "sklearn",
    "tensorboardX": "tensorboardX",
}
"""The dependencies that a device does not get, with their modules."""
INDIRECT = {"h5py", "rich", "scipy"}
"""Other dependencies bring these where a device needs them."""
OF_EXTRAS = ["dp_accounting", "h5py", "keras", "PIL", "pymatreader", "scipy", "tensorflow"]


def requirements(lines):
    return {found.name: found for found in map(Requirement, lines)}


def code_of_wheel(project, folder):
    [wheel] = WheelBuilder(str(project)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_each_dependency_of_thinwire_is_the_same_or_is_left_out_on_purpose():
    own = requirements(OWN["dependencies"] + OWN["optional-dependencies"]["tensorflow"])
    main = requirements(MAIN["dependencies"])
    assert set(own) == set(main) - set(LEFT_OUT) - INDIRECT
    assert all(found.specifier == main[name].specifier for name, found in own.items())
    assert not any(found.extras for found in own.values())  # flwr[simulation] brings Ray.
    for key in ("version", "requires-python", "scripts"):
        assert OWN[key] == MAIN[key]


def test_its_wheel_has_the_files_of_the_main_wheel(tmp_path):
    assert code_of_wheel(DEVICE, tmp_path) == code_of_wheel(ROOT, tmp_path)


def test_a_devices_modules_import_without_the_extras_and_what_is_left_out():
    code = f"""
import sys
sys.modules.update(dict.fromkeys({["ray", *LEFT_OUT.values(), *OF_EXTRAS]}))
import thinwire.device.program, fl_app.device_app, fl_app.client.direct_node, clients.lite.learner
assert "pandas" not in sys.modules
import thinwire.cli.predict, thinwire.deployed, thinwire.device.checks, clients.data.tables.live
thinwire.load, thinwire.ThinwireError
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
