"""Build DeepSpeed's wheel with its ops: `python -m recipe.build_ops SETTINGS SOURCE OUT`.

SETTINGS is a JSON file of compile.Settings and SOURCE the unpacked sdist, which is changed. OUT gets the wheel, and
ops.json, which says where each op is. DeepSpeed's own setup.py runs, and only the compiling is taken over.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from .compile import Build, Settings
from .preflight import try_toolchain


def _describe_cpu(settings: Settings) -> None:
    """DeepSpeed picks its vector width from py-cpuinfo, so that must describe the locked CPU."""
    cpuinfo: Any = importlib.import_module("cpuinfo")
    if settings.cpu == "native":
        cpuinfo.get_cpu_info = functools.lru_cache(cpuinfo.get_cpu_info)  # a second for each call
    else:
        cpuinfo.get_cpu_info = lambda: {"arch": "X86_64", "flags": settings.cpu_flags}


def _choose_ops(settings: Settings) -> dict[str, str]:
    """Switch the ops on, and return every op's name by its module's."""
    # This imports all of DeepSpeed, and some releases then ask for the GPU's capability without looking for a GPU.
    with mock.patch("torch.cuda.get_device_capability", return_value=(0, 0)):
        builders = importlib.import_module("op_builder.all_ops").ALL_OPS
    for name, builder in builders.items():
        if name not in settings.ops:
            os.environ[builder.BUILD_VAR] = "0"
        elif builder.is_compatible(True):
            os.environ[builder.BUILD_VAR] = "1"
        else:  # setup.py would leave it out without a word
            raise SystemExit(f"error: DeepSpeed cannot build {name} here: {builder.error_log}")
    if unknown := set(settings.ops) - set(builders):
        raise SystemExit(f"error: this DeepSpeed has no op called {', '.join(sorted(unknown))}")
    return {builder.absolute_name(): name for name, builder in builders.items()}


def _take_over(build: Build) -> None:
    from torch.utils.cpp_extension import BuildExtension

    stock_one, stock_all = BuildExtension.build_extension, BuildExtension.build_extensions

    def build_extension(self: Any, extension: Any) -> None:
        build.plan(self, extension, functools.partial(stock_one, self))

    def build_extensions(self: Any) -> None:
        stock_all(self)
        build.run()

    BuildExtension.build_extension, BuildExtension.build_extensions = build_extension, build_extensions


def main(settings: Settings, source: Path, out: Path, work: Path) -> None:
    os.environ.update(
        DS_ACCELERATOR="cuda",  # or a host with no GPU builds CPU stand-ins under the same names
        DS_BUILD_OPS="0",
        TORCH_CUDA_ARCH_LIST=";".join(settings.gpus),
        CUDA_VISIBLE_DEVICES="",  # the wheel is cached, so it must not depend on the builder's GPU
    )
    os.chdir(source)
    sys.path.insert(0, str(source))
    build = None
    if settings.ops:
        print("progress: trying the headers and nvcc", flush=True)
        try_toolchain(work, settings.gpus, sysconfig.get_path("include"))
        _describe_cpu(settings)
        build = Build(settings, work, _choose_ops(settings))
        _take_over(build)
    sys.argv = ["setup.py", "--quiet", "bdist_wheel", "--dist-dir", str(out)]
    runpy.run_path(str(source / "setup.py"), run_name="__main__")
    site = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    built = {
        p.name: {"file": str(site / p.file), "cuda": p.has_kernels} for p in (build.plans if build else ())
    }
    if missing := set(settings.ops) - set(built):
        raise SystemExit(f"error: DeepSpeed's setup.py left out {', '.join(sorted(missing))}")
    (out / "ops.json").write_text(json.dumps(built, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    job, sdist, destination = (Path(argument).absolute() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        main(Settings(**json.loads(job.read_text())), sdist, destination, Path(scratch))
