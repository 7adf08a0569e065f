"""Break a copy of a real environment, and see the right check catch it, say why, and blame the right party."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from envbuilder.certify import plan, suite, targets
from envbuilder.diagnose import explain
from envbuilder.lock.conda import call_rattler
from envbuilder.lock.file import read_lock
from envbuilder.sources.mirrors import find_sources
from envbuilder.support.progress import Reporter

pytestmark = pytest.mark.slow

IDLE_CPU_ADAM = """
#include <Python.h>
static PyObject* nothing(PyObject* self, PyObject* arguments) { return PyLong_FromLong(0); }
static PyMethodDef methods[] = {
    {"create_adam", nothing, METH_VARARGS}, {"adam_update", nothing, METH_VARARGS},
    {"destroy_adam", nothing, METH_VARARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "cpu_adam_op", 0, -1, methods};
PyMODINIT_FUNC PyInit_cpu_adam_op(void) { return PyModule_Create(&module); }
"""


class Copy:
    """Its files are hard links to the real environment's, so they are replaced and never edited."""

    def __init__(self, prefix, lock, folder):
        self.prefix, self.lock, self.logs, self._attic = prefix, lock, folder / "logs", folder
        self.site = prefix / f"lib/python{lock.stack.python}/site-packages"
        self._undo = []

    def remove(self, path):
        kept = self._attic / f"kept-{len(self._undo)}"
        self._undo.append((path, path.rename(kept) if os.path.lexists(path) else None))

    def put(self, path, content):
        self.remove(path)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755)

    def append(self, name, text):
        self.put(self.site / name, (self.site / name).read_text() + text)

    def op(self, name):
        return next(self.site.glob(f"deepspeed/ops/*/{name}_op.*.so"))

    def restore(self):
        for path, kept in reversed(self._undo):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if kept:
                kept.rename(path)

    def check(self, *names, target=None):
        target = target or targets.environment(self.prefix, self.lock)
        self.certificate = suite.certify(target, reporter=Reporter(), logs=self.logs, only=names)
        self.checks = {check.name: check for check in self.certificate.checks}

    def caught(self, name, *words, blame="environment"):
        check = self.checks[name]
        assert (self.certificate.level, check.status) == ("failed", "failed")
        assert not [word for word in words if word not in check.message], check.message
        assert check.fix
        diagnosis = explain(suite.log_file(self.logs, name).read_text())
        assert diagnosis.blame == blame, diagnosis

    def passed(self, *names):
        assert [(name, self.checks[name].message) for name in names] == [(name, "") for name in names]
        assert {self.checks[name].status for name in names} == {"passed"}


@pytest.fixture(scope="module")
def linked(real_folder, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("broken") / "env"
    subprocess.run(["cp", "-al", (real_folder / "env").resolve(), prefix], check=True)
    yield prefix, read_lock(real_folder / "conda-lock.yml")
    shutil.rmtree(prefix)


@pytest.fixture
def copy(linked, tmp_path, no_gpu):
    copy = Copy(*linked, tmp_path)
    yield copy
    copy.restore()


def test_an_nvcc_of_another_major(copy, tmp_path, monkeypatch):
    toolkit = tmp_path / "toolkit"
    install = ["-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([sys.executable, *install, toolkit, "nvidia-cuda-nvcc==13.0.*"], check=True)
    copy.put(copy.prefix / "bin/nvcc", next(toolkit.rglob("bin/nvcc")).read_bytes())
    monkeypatch.setenv("DS_SKIP_CUDA_CHECK", "1")
    copy.check("nvcc-version")
    copy.caught("nvcc-version", "Installed CUDA version 13.0 does not match", copy.lock.stack.torch_cuda)


def test_a_cpu_only_torch(copy, tmp_path):
    sources, log, prefix = find_sources(), tmp_path / "conda.log", tmp_path / "cpu"
    specs = ["pytorch 2.13.* cpu_generic*", "python 3.11.*", "libblas * *openblas"]
    virtual = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}
    spec = {
        "action": "solve",
        "specs": specs,
        "extras": [],
        "pins": [],
        "as_of": "2026-12-31",
        "virtual": virtual,
    }
    packages = call_rattler(spec, "solving", sources, log)
    call_rattler(
        {"action": "install", "packages": packages, "prefix": str(prefix)}, "installing", sources, log
    )
    copy.check("torch-build", "torch-code", "matmul", target=targets.interpreter(prefix / "bin/python"))
    shutil.rmtree(prefix)
    copy.caught("torch-build", "is not a CUDA build")
    copy.caught("torch-code", "no libtorch_cuda.so")
    copy.passed("matmul")


def test_a_gpu_that_the_host_shows_and_torch_cannot_use(copy, shown_gpu):
    copy.check("gpu", "matmul", "collectives", "op-code")
    for name in ("gpu", "matmul", "collectives"):
        copy.caught(name, "the host has a GPU that torch cannot use", blame="host")
    copy.passed("op-code")
    assert copy.certificate.tested_gpus == ()


def test_a_missing_bitsandbytes_library(copy):
    for library in copy.site.glob("bitsandbytes/libbitsandbytes_cuda12*.so"):
        copy.remove(library)
    copy.check("bitsandbytes-library")
    copy.caught("bitsandbytes-library", "CUDA binary not found: libbitsandbytes_cuda121.so")


def test_no_code_for_the_target(copy):
    """torch and bitsandbytes serve a T4, which the ops were not built for. Nothing here serves a B200."""
    stack = copy.lock.stack
    copy.lock = copy.lock.model_copy(update={"stack": stack.model_copy(update={"gpus": ("7.5", "8.9")})})
    copy.check("op-code", "torch-code")
    copy.caught("op-code", "fused_adam has no machine code for compute capability 7.5 (", "sm_80, sm_90")
    copy.passed("torch-code")

    copy.lock = copy.lock.model_copy(update={"stack": stack.model_copy(update={"gpus": ("10.0",)})})
    copy.check("torch-code", "bitsandbytes-library", "nvcc-kernel")
    copy.caught("torch-code", "torch has no machine code for compute capability 10.0")
    copy.caught("bitsandbytes-library", "bitsandbytes has no machine code for compute capability 10.0")
    copy.caught("nvcc-kernel", "compute_100")


def test_a_truncated_op(copy):
    copy.put(copy.op("fused_adam"), copy.op("fused_adam").read_bytes()[:100_000])
    copy.check("op-load", "op-code", "async-io")
    copy.caught("op-load", "fused_adam_op", "is truncated")
    copy.caught("op-code", "fused_adam_op", "is truncated")
    copy.passed("async-io")


def test_an_op_that_returns_wrong_numbers(copy, write, tmp_path):
    include = f"-I{copy.prefix}/include/python{copy.lock.stack.python}"
    compile_op = [copy.prefix / "bin/gcc", "-shared", "-fPIC", include, write("idle.c", IDLE_CPU_ADAM)]
    subprocess.run([*compile_op, "-o", tmp_path / "idle.so"], check=True)
    copy.put(copy.op("cpu_adam"), (tmp_path / "idle.so").read_bytes())
    copy.check("op-load", "cpu-adam", "zero2-offload")
    copy.passed("op-load")
    copy.caught("cpu-adam", "cpu_adam_op", "gives wrong numbers")
    copy.caught("zero2-offload", "weights did not move")


def test_an_optimizer_that_is_only_a_little_wrong(copy):
    """It trains, and the loss falls."""
    copy.append(
        "deepspeed/ops/adam/cpu_adam.py",
        "\nstep = DeepSpeedCPUAdam.step\n"
        "def uncorrected(self):\n"
        "    self.param_groups[0]['bias_correction'] = False\n"
        "    return step(self)\n"
        "DeepSpeedCPUAdam.step = uncorrected\n",
    )
    copy.check("cpu-adam", "zero1")
    copy.caught("cpu-adam", "gives wrong numbers")
    copy.caught("zero1", "beside one plain process", "gives wrong numbers")


def test_ops_that_a_gpu_host_would_ignore(copy):
    copy.append("deepspeed/git_version_info_installed.py", "\naccelerator_name = 'cpu'\n")
    copy.check("op-load")
    copy.caught("op-load", "built for the cpu accelerator")


def test_a_shadowing_library(copy, tmp_path, monkeypatch):
    own = next(copy.site.glob("nvidia/*/lib/libnvJitLink.so.12"))
    (tmp_path / "module").mkdir()
    shadow = Path(shutil.copy(own, tmp_path / "module"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(shadow.parent))
    unactivated = targets.interpreter(copy.prefix / "bin/python")
    copy.check("libraries", target=unactivated)  # it restarts with its own libraries first
    copy.passed("libraries")

    copy.remove(copy.site / "_envbuilder_hook.pth")  # now it is like any other Python
    copy.check("libraries", target=unactivated)
    copy.caught("libraries", "shadowing its own", "module/libnvJitLink.so.12")

    copy.check("libraries")  # activation puts the environment's own first
    copy.passed("libraries")

    monkeypatch.setenv("LD_PRELOAD", str(shadow))
    copy.check("libraries")
    copy.caught("libraries", "module/libnvJitLink.so.12")


def test_packages_changed_after_the_lock(copy):
    (record,) = copy.site.glob("tqdm-*.dist-info/METADATA")
    copy.put(record, "Name: tqdm\nVersion: 1.0\n")
    copy.remove(copy.site / "later-2.0.dist-info")
    (copy.site / "later-2.0.dist-info").mkdir()
    (copy.site / "later-2.0.dist-info/METADATA").write_text("Name: Later\nVersion: 2.0\n")
    copy.append("torch/optim/adamw.py", "# edited\n")
    copy.check("lock")
    copy.caught("lock", "tqdm is 1.0, and the lock has", "later 2.0 is installed", "torch/optim/adamw.py")


def test_an_environment_made_from_another_lock(copy):
    copy.lock = copy.lock.model_copy(update={"python": copy.lock.python[1:]})
    copy.check("lock")
    copy.caught("lock", "it was installed from v1-sha256:")


def test_a_missing_deepspeed(copy):
    for path in copy.site.glob("deepspeed*"):
        copy.remove(path)
    copy.check("packages", "zero2", "collectives")
    copy.caught("packages", "not installed: deepspeed")
    copy.caught("zero2", "No module named 'deepspeed'")
    copy.passed("collectives")


def test_an_extra_that_does_not_import(copy):
    extras = copy.lock.extras.model_copy(update={"wheels": ("Py_CPUinfo>=1", "absent; os_name == 'nt'")})
    copy.lock = copy.lock.model_copy(update={"extras": extras})
    copy.append("cpuinfo/__init__.py", "\nimport a_need_that_was_not_declared\n")
    copy.check("imports")
    copy.caught("imports", "import cpuinfo: ModuleNotFoundError")


def test_a_segfault_and_a_hang_hide_nothing_else(copy, monkeypatch):
    copy.append(
        "deepspeed/runtime/zero/stage_1_and_2.py",
        "\nstep = DeepSpeedZeroOptimizer.step\n"
        "def pin_memory(self):\n"
        "    if self.cpu_offload and dist.get_rank() == 1:\n"
        "        __import__('ctypes').memset(0, 0, 1)\n"
        "    while not self.partition_gradients:\n"
        "        __import__('time').sleep(1)\n"
        "    return step(self)\n"
        "DeepSpeedZeroOptimizer.step = pin_memory\n",
    )
    specs = [dataclasses.replace(spec, seconds=8) if spec.name == "zero1" else spec for spec in plan.CHECKS]
    monkeypatch.setattr(plan, "CHECKS", specs)
    copy.check("zero1", "zero2", "zero2-offload")
    copy.caught("zero2-offload", "SIGSEGV in pin_memory (deepspeed/runtime/zero/stage_1_and_2.py:")
    copy.caught("zero1", "timed out after 8 s in ", blame="unknown")
    copy.passed("zero2")


def test_a_run_whose_steps_were_all_skipped(copy):
    copy.append(
        "deepspeed/runtime/zero/stage_1_and_2.py",
        "\nDeepSpeedZeroOptimizer.step = lambda self: setattr(self, 'overflow', True)\n",
    )
    copy.check("zero2-bf16")
    copy.caught("zero2-bf16", "12 of 12 steps were skipped for overflow")


def test_a_toolchain_that_needs_activation(copy):
    copy.remove(copy.site / "_envbuilder_hook.pth")
    copy.check("toolchain")
    copy.caught("toolchain", "toolchain")


def test_missing_headers_and_a_missing_ptxas(copy):
    copy.remove(copy.prefix / "targets/x86_64-linux/include/crt")
    copy.remove(copy.site / "triton/backends/nvidia/bin/ptxas")
    for headers in copy.site.glob("nvidia/*/include/crt"):
        copy.remove(headers)
    copy.check("nvcc-kernel", "triton-cubin")
    copy.caught("nvcc-kernel", "crt/host_config.h")
    copy.caught("triton-cubin", "ptxas")
