"""Try the headers, nvcc and the linker in seconds, before a build that takes minutes."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

_HEADERS = ("Python.h", "libaio.h", "omp.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_profiler_api.h")
_HEADERS_OF_WHEELS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand.h")
_KERNEL = "__global__ void one(float* x) { *x = 1; }\nint main() { one<<<1, 1>>>(nullptr); }\n"


def try_toolchain(work: Path, gpus: Sequence[str], python_include: str) -> None:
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
            raise SystemExit(f"error: {problem}")
