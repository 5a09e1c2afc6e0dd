import pytest

from tests.fl_app.deployment.devices import Lab


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.setattr("strategies.registry.LATECOMER_SECONDS", 0.01)
    return Lab(tmp_path)
