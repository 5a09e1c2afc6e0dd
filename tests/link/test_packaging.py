"""`thinwire_link` as a distribution of its own."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.support import ROOT

PACKAGE = ROOT / "thinwire_link"
SOURCES = sorted(PACKAGE.rglob("*.py"))
OWN, MAIN = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (PACKAGE, ROOT))


def requirements(project):
    return {found.name: found for found in map(Requirement, project["dependencies"])}


def imported_packages(source):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_wheel_holds_the_package_and_nothing_else(tmp_path):
    [wheel] = WheelBuilder(str(PACKAGE)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = f"thinwire_link-{OWN['version']}.dist-info/"
    expected = {path.relative_to(ROOT).as_posix() for path in [*SOURCES, PACKAGE / "py.typed"]}
    assert {name for name in names if not name.startswith(metadata)} == expected
    assert metadata + "METADATA" in names


def test_it_depends_on_just_what_it_imports_and_not_on_tensorflow_or_ray():
    imported = {name for source in SOURCES for name in imported_packages(source)}
    imported = {{"Crypto": "pycryptodome"}.get(name, name) for name in imported}
    declared = requirements(OWN)
    assert imported - {"thinwire_link", *sys.stdlib_module_names} == set(declared)
    assert not {"tensorflow", "keras", "ray"} & set(declared)
    assert not any(found.extras for found in declared.values())  # flwr[simulation] brings Ray.


def test_its_versions_are_those_of_the_main_wheel():
    assert (OWN["version"], OWN["requires-python"]) == (MAIN["version"], MAIN["requires-python"])
    for name, found in requirements(OWN).items():
        assert found.specifier == requirements(MAIN)[name].specifier


def test_importing_it_changes_no_environment_variable_beyond_flowers_own():
    code = "import os, flwr; before = {*os.environ.items()}; import thinwire_link; "
    code += "print({*os.environ.items()} ^ before)"
    bare = {key: os.environ[key] for key in ("HOME", "XDG_CACHE_HOME") if key in os.environ}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=bare, capture_output=True)
    assert done.stdout.strip() == b"set()", done.stderr.decode()
