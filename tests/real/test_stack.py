"""The real torch 2.4 stack: each way in which a hand-made one goes wrong."""

import json
import os
import re
import subprocess
import sys

import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.lock.file import read_lock
from envbuilder.support.paths import matrices_dir
from tests.support import packages

pytestmark = pytest.mark.slow

KERNEL = """
#include <Python.h>
#include <cusparse.h>
#include <curand.h>
#include <libaio.h>
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
extern "C" int nvcc_version() { return __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__; }
extern "C" void launch(float* x) { twice<<<1, 1>>>(x); }
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "small"};
PyMODINIT_FUNC PyInit_small() { return PyModule_Create(&definition); }
"""
JIT = """
import ctypes
from torch.utils.cpp_extension import load
module = load("small", ["small.cu"], build_directory=".", extra_ldflags=["-lcurand", "-laio"])
print(ctypes.CDLL(module.__file__).nvcc_version())
"""
SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
modules = [CUDAExtension("small", ["small.cu"])]
setup(name="small", version="1.0", ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
ENVBUILDER = [sys.executable, "-m", "envbuilder"]


def output(command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def binutil(folder, name, *arguments):
    return output([folder / f"env/bin/x86_64-conda-linux-gnu-{name}", *arguments])


def test_it_earns_a_level_with_the_digest_of_its_shipped_certificate(real_folder):
    certificate, lock = (
        read_certificate(real_folder / "certificate.json"),
        read_lock(real_folder / "conda-lock.yml"),
    )
    assert certificate.level in ("compiled", "certified")
    assert (lock.stack.torch, lock.stack.cuda) == ("2.4.1", "12.4")
    shipped = {
        read_certificate(path).lock_digest for path in matrices_dir().glob(f"results/{lock.stack.id}/*.json")
    }
    assert shipped == {certificate.lock_digest} == {lock.digest}


def test_pip_check_passes_and_no_package_is_in_both_layers(real_folder):
    assert "No broken requirements" in output([real_folder / "env/bin/python", "-m", "pip", "check"])
    lock = read_lock(real_folder / "conda-lock.yml")
    assert not {package.name for package in lock.conda} & {package.name for package in lock.python}


def test_the_cxx_runtime_is_the_environments_own_before_anything_is_imported(real_folder):
    maps = output([real_folder / "env/bin/python", "-c", "print(open('/proc/self/maps').read())"])
    assert f"{os.path.realpath(real_folder / 'env')}/lib/libstdc++.so.6" in maps


def test_the_ops_are_portable_and_relocatable(real_folder):
    ops = json.loads((real_folder / "env/share/envbuilder/ops.json").read_text())
    assert {name for name, op in ops.items() if op["cuda"]} == {"fused_adam"}
    for op in ops.values():
        file = real_folder / "env" / op["file"]
        dynamic = binutil(real_folder, "readelf", "--dynamic", "--version-info", file)
        assert all(
            path.startswith("$ORIGIN/") for path in re.search(r"rpath: \[(.*)\]", dynamic)[1].split(":")
        )
        assert "libcuda.so" not in dynamic
        assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", dynamic)) <= 28
    code = binutil(real_folder, "objdump", "--disassemble", real_folder / "env" / ops["cpu_adam"]["file"])
    assert "%ymm" in code
    assert "%zmm" not in code


@pytest.mark.parametrize("activated", [True, False])
def test_an_extension_compiles_with_our_nvcc_while_the_host_has_another(real_folder, tmp_path, activated):
    theirs = tmp_path / "cuda-11.8"
    for folder in ("bin", "lib64"):
        (theirs / folder).mkdir(parents=True)
    for tool in ("nvcc", "gcc", "g++", "c++", "ninja"):
        (theirs / "bin" / tool).write_text("#!/bin/sh\necho 'the host tool ran' >&2; exit 1\n")
        (theirs / "bin" / tool).chmod(0o755)
    (theirs / "lib64/libnvJitLink.so.12").write_text("would break `import torch`")
    (tmp_path / "small.cu").write_text(KERNEL)
    (tmp_path / "jit.py").write_text(JIT)
    host = {"PATH": f"{theirs}/bin:/usr/bin:/bin", "CUDA_HOME": str(theirs), "HOME": str(tmp_path)}
    command = [real_folder / "env/bin/python", "jit.py"]
    if activated:
        host["LD_LIBRARY_PATH"] = f"{theirs}/lib64"
        command = ["bash", "-c", f". {real_folder}/activate && python jit.py"]
    assert "1204\n" in output(command, env=host, cwd=tmp_path)


def test_a_second_environment_compiles_only_its_new_extra_and_loads_its_own_libraries(real_folder, tmp_path):
    name, data = packages.sdist("small", "1.0", {"setup.py": SETUP, "small.cu": KERNEL}, ["torch"])
    (tmp_path / name).write_bytes(data)
    flags = [
        "--id",
        read_lock(real_folder / "conda-lock.yml").stack.id,
        "--with",
        f"small @ {(tmp_path / name).as_uri()}",
    ]
    said = output([*ENVBUILDER, "make", *flags, "--out", tmp_path / "second", "--build-only"])
    assert "fused_adam: from the cache" in said
    said = output(
        [
            *ENVBUILDER,
            "make",
            "--lock",
            tmp_path / "second/conda-lock.yml",
            "--out",
            tmp_path / "third",
            "--build-only",
        ]
    )
    assert "small 1.0: from the cache" in said
    code = "import torch, small, deepspeed.ops.aio.async_io_op; print(open('/proc/self/maps').read())"
    loaded = set(
        re.findall(r"/\S+/\.envbuilder/env-\w+", output([tmp_path / "third/env/bin/python", "-c", code]))
    )
    assert loaded == {os.path.realpath(tmp_path / "third/env")}
