from pathlib import Path

from simulations.engines.environment import QUIET, private_environment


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
