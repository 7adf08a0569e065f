"""From an existing venv or conda environment to a made one."""

import io
import subprocess
import sys
import zipfile

from envbuilder.lock.file import read_lock
from tests.support import packages
from tests.support.tiny import ROW, SITE


def venv(path, *wheels):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    for wheel in wheels:
        zipfile.ZipFile(io.BytesIO(packages.wheel(*wheel)[1])).extractall(path / SITE)
    return path / "bin/python"


def test_versions_stay_as_near_as_can_work_and_each_move_is_said(tiny):
    tiny.server.add(packages.wheel("peft", "2.0", ["torch>=2"]))
    had = [("torch", "2.4.0+cu121", ["fsspec"]), ("nvidia-cublas-cu11", "11.0"), ("numpy", "1.26.4")]
    python = venv(
        tiny.root / "old venv", *had, ("peft", "1.0"), ("datasets", "1.0", ["fsspec<2"]), ("fsspec", "2.0")
    )
    said = tiny.run("lock", "--from", python).stderr
    (folder,) = tiny.root.glob("torch2.4.*")
    lock = read_lock(folder / "conda-lock.yml")
    assert set(lock.extras.wheels) == {"datasets", "numpy", "peft"}
    assert {package.name: package.version for package in lock.python}["peft"] == "1.0"
    assert all(
        part in said for part in ("fsspec 2.0 -> 1.0", "torch 2.4.0 -> 2.4.1", "removed  nvidia-cublas-cu11")
    )
    assert "as it was" in tiny.run("lock", "--from", python).stdout
    assert "not a Python" in tiny.run("lock", "--from", "absent", code=2).stderr
    assert "cannot list" in tiny.run("lock", "--from", "/bin/false", code=2).stderr


def test_a_conda_environment_gives_what_conda_was_asked_for(tiny):
    venv(tiny.root / "conda", ("torch", "2.4.1"), ("peft", "1.0"), ("mkl-service", "2.0"), ("brotli", "1.0"))
    (tiny.root / "conda" / SITE / "brotli-1.0.dist-info/INSTALLER").write_text("conda\n")
    (tiny.root / "conda/conda-meta").mkdir()
    (tiny.root / "conda/conda-meta/history").write_text(
        "# update specs: ['python=3.11', 'conda-forge::ffmpeg', 'sox', 'pytorch::pytorch-cuda=12.1']\n"
        "# remove specs: ['sox']\n"
    )
    tiny.run("lock", "--from", "conda", "--out", "out")
    lock = read_lock(tiny.root / "out/conda-lock.yml")
    assert (lock.stack.id, lock.extras.wheels) == (ROW, ("peft",))
    assert "ffmpeg" in {package.name for package in lock.conda}
