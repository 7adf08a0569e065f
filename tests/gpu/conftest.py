import os

import pytest

from tests.gpu.stand_in import Host


@pytest.fixture
def plug_in(monkeypatch):
    """Gives this process, and what it starts, a stand-in host with these GPUs."""
    for name in [name for name in os.environ if name.startswith(("CUDA_", "SLURM_"))]:
        monkeypatch.delenv(name)

    def plug_in(host, *gpus, **more):
        for name, value in (host.variables(*gpus) | more).items():
            monkeypatch.setenv(name, value)

    return plug_in


@pytest.fixture(scope="session")
def driver_only(tmp_path_factory):
    return Host(tmp_path_factory.mktemp("driver"))
