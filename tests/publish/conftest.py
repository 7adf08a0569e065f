import os

import pytest

from envbuilder.publish.reference import parse_repository
from tests.image import support
from tests.publish.front import Front


@pytest.fixture(scope="session")
def open_registry(tmp_path_factory):
    support.need("oras")
    with support.registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def front(open_registry):
    server = Front(open_registry)
    yield server
    server.close()


@pytest.fixture
def repository(front):
    return parse_repository(f"{front.host}/team/r{os.urandom(4).hex()}")


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a job that was given no GPU, whatever this machine has
