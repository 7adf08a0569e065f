"""The training libraries' checks, on real releases laid over the real torch 2.4 stack."""

import subprocess
import sys

import pytest

from envbuilder.certify import suite, targets
from envbuilder.matrix.libraries import library_names, read_library_set
from envbuilder.support.paths import matrices_dir
from envbuilder.support.progress import Reporter

pytestmark = pytest.mark.slow


@pytest.fixture
def check(real_folder, tmp_path, monkeypatch, no_gpu):
    def run(names, *arguments):
        # Under any other name dill takes these for the user's own modules, and datasets then cannot hash a table.
        python, site = real_folder / "env/bin/python", tmp_path / "site-packages"
        (tmp_path / "excluded.txt").write_text("torch\nnumpy\ntyping-extensions\n")  # the stack has them
        install = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "--quiet",
            "--python",
            python,
            "--target",
            site,
        ]
        subprocess.run([*install, "--excludes", tmp_path / "excluded.txt", *arguments], check=True)
        monkeypatch.setenv("PYTHONPATH", str(site))
        target = targets.interpreter(python)
        certificate = suite.certify(target, reporter=Reporter(), logs=tmp_path, only=["packages", *names])
        assert set(names) <= certificate.versions.keys()  # which is what makes their checks mandatory
        return {one.name: one for one in certificate.checks}

    return run


def assert_all_train(checks):
    assert {name: one.message for name, one in checks.items() if one.status != "passed"} == {}
    assert checks.keys() == {"packages", *library_names()}
    assert checks["transformers"].details["trainer"]
    assert checks["transformers"].details["world_size"] == checks["accelerate"].details["world_size"] == 2


def test_the_recorded_set_trains(check):
    found = read_library_set(matrices_dir(), "2.4")
    pins = [f"{name}=={version}" for name, version in (found.libraries | found.companions).items()]
    assert_all_train(check(library_names(), *pins))


@pytest.mark.sweep
@pytest.mark.parametrize("day", ["2023-07-25", "2024-02-28", "2025-03-01"])
def test_older_releases_train(check, day):
    assert_all_train(check(library_names(), "--exclude-newer", day, *library_names()))


@pytest.mark.parametrize(
    ("version", "cause"),
    [pytest.param("4.52.4", "'NoneType' is not iterable", marks=pytest.mark.sweep), ("5.27.1", "PyTorch")],
)
def test_a_release_that_imports_and_cannot_train_fails(check, version, cause):
    found = check(["transformers"], f"transformers=={version}", "accelerate<1.16")["transformers"]
    assert found.status == "failed"
    assert cause in found.message
