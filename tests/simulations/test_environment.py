from pathlib import Path

import pytest

from simulations.engines.environment import QUIET, private_environment, without_proxy_for_loopback


def test_nothing_calls_out_unless_the_user_asked(tmp_path, monkeypatch):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / ".netrc").write_text("mine")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    for name in QUIET:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "0")
    environment = private_environment(tmp_path)
    assert environment["FLWR_TELEMETRY_ENABLED"] == environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["FLWR_DISABLE_UPDATE_CHECK"] == "0"
    home = Path(environment["HOME"])
    assert (home / "ray_bootstrap_config.yaml").exists()
    assert (home / ".netrc").read_text() == "mine"
    assert [path.name for path in (tmp_path / "user").iterdir()] == [".netrc"]


@pytest.mark.parametrize(
    ("given", "listed"),
    [
        ({}, "localhost,127.0.0.1,::1"),
        ({"NO_PROXY": ".office"}, ".office,localhost,127.0.0.1,::1"),
        ({"no_proxy": "*"}, "*"),
    ],
)
def test_loopback_is_added_to_the_users_exceptions_from_the_proxy(given, listed, monkeypatch):
    names = ("no_proxy", "NO_PROXY", "no_grpc_proxy")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert without_proxy_for_loopback() == dict.fromkeys(names, listed)
