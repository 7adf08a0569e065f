"""Compiled extras on the real torch 2.4 stack."""

import os
import shutil
import subprocess
import time

import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.lock.file import read_lock
from envbuilder.support import cache
from tests.real.test_stack import ENVBUILDER, output

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
modules = [CUDAExtension(name, [name + ".cu"]) for name in ("first", "second")]
setup(name="gated", version="1.0", ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""


@pytest.mark.slow
def test_a_git_package_that_imports_torch_resumes_its_compile_after_kill_9(real_folder, tmp_path):
    """The second file includes a pipe, so it compiles only once the test lets it."""
    gate, repository = tmp_path / "gate.h", tmp_path / "gated"
    os.mkfifo(gate)
    repository.mkdir()
    (repository / "setup.py").write_text(SETUP)
    (repository / "first.cu").write_text("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }\n")
    (repository / "second.cu").write_text(f'#include "{gate}"\n')
    git = ["git", "-C", repository, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        output([*git, *step])
    make = [*ENVBUILDER, "make", "--id", read_lock(real_folder / "conda-lock.yml").stack.id, "--build-only"]
    make += ["--with", f"gated @ git+{repository.as_uri()}", "--out", tmp_path / "out"]
    earlier = set(cache.part("built").glob("gated-*/finished.txt"))

    def start_until_finished(count):
        running = subprocess.Popen(make, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        while running.poll() is None:
            for tally in set(cache.part("built").glob("gated-*/finished.txt")) - earlier:
                if len(tally.read_text().splitlines()) == count:
                    return running, tally.parent
            time.sleep(0.2)
        pytest.fail(running.stdout.read())

    running, _ = start_until_finished(1)
    running.kill()
    assert "gated has 2 files to compile" in running.communicate()[0]
    running, objects = start_until_finished(2)
    try:
        [ccache, *_] = (tmp_path / "out").glob(".envbuilder/env-*/bin/ccache")
        counts = dict(map(str.split, output([ccache, "-d", objects, "--print-stats"]).splitlines()))
    finally:
        opened = gate.with_suffix(".new")
        opened.write_text("")
        with gate.open("w"):
            opened.replace(gate)
        said = running.communicate()[0]
    assert (counts["cache_miss"], counts["preprocessed_cache_hit"]) == ("1", "1")
    assert running.returncode == 0, said
    assert "1 of them done before" in said
    assert not objects.exists()
    shutil.rmtree(tmp_path / "out")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("torch", "extras"),
    [
        ("2.4", ["causal-conv1d", "xformers", "liger-kernel", "torchvision", "mpi4py"]),
        ("2.8", ["vllm"]),
    ],
)
def test_real_packages_are_made_and_pass_their_checks(tmp_path, torch, extras):
    flags = [word for extra in extras for word in ("--with", extra)]
    output([*ENVBUILDER, "make", "--torch", torch, "--gpu", "a100", *flags, "--out", tmp_path / "out"])
    passed = {
        one.name
        for one in read_certificate(tmp_path / "out/certificate.json").checks
        if one.status == "passed"
    }
    assert passed >= {"extensions", *extras}
    shutil.rmtree(tmp_path / "out")
