from types import SimpleNamespace

import pytest

from simulations.engines import resources
from simulations.engines.resources import Resources, count_gpus


@pytest.mark.parametrize(
    ("cores", "gigabytes", "nodes", "threads", "expected"),
    [(8, 64, 100, 1, 8), (8, 64, 3, 1, 3), (8, 4, 100, 1, 3), (8, 64, 100, 4, 2), (8, 0, 9, 0, 1)],
)
def test_workers_fit_cores_memory_and_nodes(
    monkeypatch, cores, gigabytes, nodes, threads, expected
):
    memory = SimpleNamespace(available=gigabytes << 30)
    monkeypatch.setattr(resources.joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: memory)
    assert Resources.of_this_machine(nodes, threads, None).workers == expected


@pytest.mark.parametrize(
    ("workers", "gpus", "share"),
    [(4, 1, 0.25), (3, 1, 0.25), (4, 2, 0.5), (2, 4, 1.0), (4, 0, 0.0)],
)
def test_workers_share_the_gpus(workers, gpus, share):
    assert f"client-resources-num-gpus={share}" in Resources(workers, gpus).federation_config(10)


@pytest.mark.parametrize(("visible", "expected"), [(None, 2), ("1", 1), ("", 0), ("-1", 0)])
def test_gpus_are_counted_as_cuda_sees_them(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert count_gpus() == 0
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'\necho 'GPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert count_gpus() == expected
