"""A make-believe GPU host, on which real torch and DeepSpeed take their CUDA paths on the CPU.

It rehearses; it proves nothing about a GPU. Its GPUs' names keep its certificates from earning a level.

    python -m tests.gpu.stand_in PREFIX GPUS COMMAND...

runs a command on it. PREFIX is a made environment, whose CUDA headers the runtime is built against.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.evidence import STAND_IN

HERE = Path(__file__).parent
DRIVER = "595.45.04"
# The kernels that nvcc, triton and inductor build are launched, and compute nothing.
NO_NUMBERS = {"nvcc-kernel", "triton-kernel", "torch-compile"}


@dataclass(frozen=True)
class Gpu:
    capability: str = "9.0"
    free: int = 79 << 30
    exclusive: bool = False
    slice_of: int | None = None  # the bus of the GPU that it is a MIG slice of


def uuid(number, kind="GPU"):
    return f"{kind}-{number:08x}-0000-0000-0000-000000000000"


def _compile(library, *arguments):
    common = ["-O1", "-shared", "-fPIC", f'-DDRIVER="{DRIVER}"', f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *common, "-o", library, *arguments], check=True, cwd=HERE)


class Host:
    """As in many containers, there is no unversioned libcuda.so."""

    def __init__(self, folder):
        self.folder, self.lib = folder, folder / "lib"
        self.lib.mkdir(parents=True)
        self._link = [self.lib / "libcuda.so.1", "-Wl,-rpath,$ORIGIN"]
        _compile(self.lib / "libcuda.so.1", "driver.c")
        _compile(self.lib / "libnvidia-ml.so.1", "nvml.c", *self._link)

    def add_runtime(self, include, adam_source):
        size = re.search(r"(\w+) sizes\[", adam_source.read_text())[1]
        sources = ["runtime.c", "idle.c", "nccl.c", f"-I{include}", f"-DADAM_SIZE={size}", "-lm"]
        _compile(self.lib / "runtime.so", *sources, *self._link)
        return self

    def add_runtime_of(self, prefix):
        source = next(prefix.glob("lib/*/site-packages/deepspeed/ops/csrc/adam/multi_tensor_apply.cuh"))
        return self.add_runtime(prefix / "cuda/include", source)

    def variables(self, *gpus):
        listed, shown = [], {}
        for number, gpu in enumerate(gpus):
            name, bus = f"{STAND_IN} {gpu.capability}", number if gpu.slice_of is None else gpu.slice_of
            own = uuid(number, "GPU" if gpu.slice_of is None else "MIG")
            listed.append(f"{name},{own},{gpu.capability},{bus},{gpu.exclusive:d},{gpu.free};")
            shown[bus] = f"{name}, {gpu.capability}, {DRIVER}, {uuid(bus)}"
        smi = self.folder / "nvidia-smi"
        smi.write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in shown.values())]))
        smi.chmod(0o755)

        def ahead(name, value):
            return {name: ":".join(filter(None, [str(value), os.environ.get(name)]))}

        found = {"STAND_IN_GPUS": "".join(listed), "STAND_IN_FOLDER": str(self.folder)}
        found |= ahead("PATH", self.folder) | ahead("LD_LIBRARY_PATH", self.lib)
        if (self.lib / "runtime.so").exists():
            found |= ahead("LD_PRELOAD", self.lib / "runtime.so") | ahead("PYTHONPATH", HERE / "python")
        return found
