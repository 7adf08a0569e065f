"""Build DeepSpeed's wheel with its ops. Its own setup.py runs, and only the compiling is taken over."""

from __future__ import annotations

import functools
import importlib
import json
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

from .. import arch, events, layout
from .compile import Build, Settings
from .package import set_variables, wrap_compilers

_HEADERS = ("Python.h", "libaio.h", "omp.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_profiler_api.h")
_HEADERS_OF_WHEELS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand.h")
_KERNEL = "__global__ void one(float* x) { *x = 1; }\nint main() { one<<<1, 1>>>(nullptr); }\n"


def _try_toolchain(work: Path, gpus: list[str]) -> None:
    """Try the headers, nvcc and the linker in seconds, before a build that takes minutes."""
    python_include = sysconfig.get_path("include")
    (work / "headers.cpp").write_text(
        "".join(f"#include <{name}>\n" for name in _HEADERS + _HEADERS_OF_WHEELS)
    )
    (work / "kernel.cu").write_text(_KERNEL)
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (gpu.replace(".", "") for gpu in gpus)]
    steps = {
        "a header that the ops need is missing": [
            *(os.environ["CXX"], "-M", "-o", "headers.d", f"-I{python_include}", "headers.cpp")
        ],
        "nvcc cannot compile and link a kernel for the targets": [
            *(os.environ["CUDACXX"], "-ccbin", os.environ["CXX"], *targets, "kernel.cu", "-o", "kernel"),
            *("-lcurand", "-lcuda", "-laio", "-Xlinker=--allow-shlib-undefined"),
        ],
    }
    for problem, command in steps.items():
        if subprocess.run(command, cwd=work, check=False).returncode:
            raise events.stop(problem)


def _describe_cpu(settings: Settings) -> None:
    """DeepSpeed picks its vector width from py-cpuinfo, so that must describe the locked CPU."""
    cpuinfo: Any = importlib.import_module("cpuinfo")
    if settings.cpu == "native":
        cpuinfo.get_cpu_info = functools.lru_cache(cpuinfo.get_cpu_info)  # a second for each call
    else:
        cpuinfo.get_cpu_info = lambda: {"arch": arch.MACHINE.upper(), "flags": settings.cpu_flags}


def _choose_ops(settings: Settings) -> dict[str, Any]:
    """Switch the ops on, and return every builder: setup.py adds the ops that these depend on."""
    # This imports all of DeepSpeed, and some releases then ask for the GPU's capability without looking for a GPU.
    with mock.patch("torch.cuda.get_device_capability", return_value=(0, 0)):
        builders = importlib.import_module("op_builder.all_ops").ALL_OPS
    for name, builder in builders.items():
        if name not in settings.names:
            os.environ[builder.BUILD_VAR] = "0"
        elif builder.is_compatible(True):
            os.environ[builder.BUILD_VAR] = "1"
        else:  # setup.py would leave it out without a word
            raise events.stop(f"DeepSpeed cannot build {name} here: {builder.error_log}")
    if unknown := set(settings.names) - set(builders):
        raise events.stop(f"this DeepSpeed has no op called {', '.join(sorted(unknown))}")
    return dict(builders)


def _take_over(build: Build) -> None:
    from torch.utils.cpp_extension import BuildExtension

    stock_one, stock_all = BuildExtension.build_extension, BuildExtension.build_extensions

    def build_extension(self: Any, extension: Any) -> None:
        build.add(self, extension, functools.partial(stock_one, self))

    def build_extensions(self: Any) -> None:
        stock_all(self)
        build.run()

    BuildExtension.build_extension, BuildExtension.build_extensions = build_extension, build_extensions


def _describe_ops(settings: Settings, builders: dict[str, Any], out: Path) -> dict[str, Any]:
    site = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
        files = {
            name.partition(".")[0].replace("/", "."): name
            for name in wheel.namelist()
            if name.endswith(".so")
        }
    if missing := [name for name in settings.names if builders[name].absolute_name() not in files]:
        raise events.stop(f"DeepSpeed's setup.py left out {', '.join(missing)}")
    return {
        name: {
            "file": str(site / files[builder.absolute_name()]),
            "cuda": any(source.endswith(".cu") for source in builder.sources()),
        }
        for name, builder in builders.items()
        if builder.absolute_name() in files
    }


def main(entry: str, source: str, out: str) -> None:
    job, work = (
        json.loads(Path(entry).read_bytes()),
        Path(tempfile.mkdtemp()),
    )  # TMPDIR is the installer's scratch space
    settings = Settings(**job["ops"], jobs=job["jobs"])
    set_variables(job)
    # Or a host with no GPU builds CPU stand-ins under the same names. With no op, no GPU is asked about.
    os.environ.update(DS_ACCELERATOR="cuda" if settings.names else "cpu", DS_BUILD_OPS="0")
    os.chdir(source)
    detection = Path("deepspeed/accelerator/real_accelerator.py")
    if detection.exists() and b"elif is_current_accelerator_supported" in detection.read_bytes():
        del os.environ["DS_ACCELERATOR"]  # these releases recurse without end on it, and fall back to CUDA
    sys.path.insert(0, source)
    builders = {}
    if settings.names:
        events.emit(progress="trying the headers and nvcc")
        _try_toolchain(work, job["gpus"])
        _describe_cpu(settings)
        builders = _choose_ops(settings)
        if settings.stock:
            events.emit(progress="DeepSpeed's stock build")
            linking = [f"-L{sys.prefix}/cuda/lib64", "-Wl,--as-needed"]
            wrap_compilers(work, linking, {"-march=native": f"-march={settings.cpu}"})
        else:
            names = {builder.absolute_name(): name for name, builder in builders.items()}
            _take_over(Build(settings, work, names))
    sys.argv = ["setup.py", "--quiet", "bdist_wheel", "--dist-dir", out]
    runpy.run_path(f"{source}/setup.py", run_name="__main__")
    Path(out, layout.OPS_NAME).write_text(
        json.dumps(_describe_ops(settings, builders, Path(out)), indent=2, sort_keys=True) + "\n"
    )
