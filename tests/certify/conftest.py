import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from envbuilder import host
from envbuilder.certificate.evidence import read_certificate
from envbuilder.certify import suite, targets
from envbuilder.support.progress import Reporter
from envbuilder.support.stack import Gpu, Hardware


@pytest.fixture(scope="session")
def stored_file():
    """What a real run wrote, with check set 1. Never regenerate it: later releases must read it as it is."""
    return Path(__file__).with_name("stored") / "schema-1.json"


@pytest.fixture(scope="session")
def stored(stored_file):
    return read_certificate(stored_file)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a job that was given no GPU, whatever this machine has


@pytest.fixture
def shown_gpu(monkeypatch):
    """The host shows a GPU, which is not really there."""
    shown = Hardware(gpus=(Gpu(name="NVIDIA H100", capability="9.0"),), driver="580.65.06", glibc="2.36")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a job that was given no GPU, whatever this machine has
    monkeypatch.setattr(host, "hardware", lambda: shown)
    return shown


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def check_python(tmp_path, monkeypatch, no_gpu):
    """Check the Python that runs the tests, which has no torch, with tmp_path/site on its path."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def run(**options):
        target = targets.interpreter(Path(sys.executable))
        certificate = suite.certify(target, reporter=Reporter(), logs=tmp_path / "logs", **options)
        return certificate, {check.name: check for check in certificate.checks}

    return run


@pytest.fixture
def command(tmp_path, no_gpu):
    def run(*arguments, wait=True, **variables):
        env = {**os.environ, "ENVBUILDER_CACHE_DIR": str(tmp_path / "cache"), **variables}
        words = [sys.executable, "-m", "envbuilder", "certify", *map(str, arguments)]
        if wait:
            return subprocess.run(words, env=env, capture_output=True, text=True, check=False)
        return subprocess.Popen(words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    return run
