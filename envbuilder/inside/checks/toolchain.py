"""The compilers are found, suit torch, and build a kernel."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from .context import REMAKE, Context, Details, Failure, require, run
from .machine_code import require_code, targets

_INSTALL_TOOLKIT = (
    "Install a CUDA toolkit of torch's CUDA version and set CUDA_HOME, or use `envbuilder make`."
)
_KERNEL = r"""
#include <cuda_fp16.h>
#include <cuda_runtime.h>

__global__ void add_index(float* values, int count) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) values[index] += __half2float(__int2half_rn(index));
}

extern "C" const char* launch(float* values, int count) {
    add_index<<<(count + 127) / 128, 128>>>(values, count);
    cudaError_t error = cudaGetLastError();
    if (error == cudaSuccess) error = cudaDeviceSynchronize();
    return error == cudaSuccess ? "" : cudaGetErrorString(error);
}
"""


def _cuda_home(env: dict[str, str]) -> str | None:
    """Where torch looks, in torch's order."""
    nvcc = shutil.which("nvcc", path=env.get("PATH"))
    fallback = "/usr/local/cuda" if os.path.exists("/usr/local/cuda") else None
    return (
        env.get("CUDA_HOME") or env.get("CUDA_PATH") or (str(Path(nvcc).parent.parent) if nvcc else fallback)
    )


def cuda_home() -> Path:
    home = _cuda_home(dict(os.environ))
    if home is None:
        raise Failure("CUDA_HOME does not exist: there is no nvcc to compile with", _INSTALL_TOOLKIT)
    require(Path(home, "bin", "nvcc").exists(), f"CUDA_HOME has no nvcc: {home}/bin/nvcc", _INSTALL_TOOLKIT)
    return Path(home)


def driver_stub() -> Path:
    """The toolkit's stand-in for libcuda, which can be linked against where there is no driver."""
    home = cuda_home()
    folders = [
        f"{home}/lib64/stubs",
        f"{home}/lib/stubs",
        *os.environ.get("LIBRARY_PATH", "").split(":"),
    ]
    for folder in folders:
        if Path(folder, "libcuda.so").exists():
            return Path(folder, "libcuda.so")
    raise Failure("there is neither a driver nor the toolkit's libcuda.so stub", _INSTALL_TOOLKIT)


def load_driver_stub() -> None:
    ctypes.CDLL(str(driver_stub()))


def _unactivated() -> dict[str, str]:
    """The variables that this Python ends up with when nobody activates it, as in a Jupyter kernel."""
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    output = run([sys.executable, "-s", "-c", script], env={"PATH": "/usr/local/cuda/bin:/usr/bin:/bin"})
    return dict(json.loads(output.splitlines()[-1]))


def found(context: Context) -> Details:
    env = _unactivated() if context.lock else dict(os.environ)
    home = _cuda_home(env)
    programs = {
        "nvcc": f"{home}/bin/nvcc" if home else "nvcc",
        "C compiler": shlex.split(env.get("CC") or "gcc")[0],
        "C++ compiler": shlex.split(env.get("CXX") or "c++")[0],
        "ninja": "ninja",
    }
    tools = {name: shutil.which(program, path=env.get("PATH")) for name, program in programs.items()}
    header = Path(sysconfig.get_paths()["include"], "Python.h")
    tools["Python.h"] = str(header) if header.exists() else None
    missing = [name for name, path in tools.items() if not path]
    fix = REMAKE if context.lock else "Install what is missing, or use `envbuilder make`."
    require(not missing, f"the toolchain is incomplete: cannot find {', '.join(missing)}", fix)
    if context.lock:
        prefix = Path(sys.prefix).resolve()
        foreign = [str(path) for path in tools.values() if prefix not in Path(str(path)).resolve().parents]
        require(not foreign, f"unactivated, the host's toolchain is used: {', '.join(foreign)}", fix)
    release = re.search(r"release \d+\.\d+, V([\d.]+)", run([str(tools["nvcc"]), "--version"], env))
    compiler = run([str(tools["C++ compiler"]), "-dumpfullversion", "-dumpversion"], env).strip()
    return {"tools": tools, "versions": {"nvcc": release[1] if release else "unknown", "c++": compiler}}


def nvcc_version(context: Context) -> Details:
    from .device import require_cuda_build

    require_cuda_build()
    cuda_home()

    import torch
    from deepspeed.ops.op_builder import builder

    nvcc = ".".join(map(str, builder.installed_cuda_version()))
    try:
        builder.assert_no_cuda_mismatch()
    except Exception as error:
        fix = REMAKE if context.lock else _INSTALL_TOOLKIT
        raise Failure(str(error).replace(">- ", ""), fix) from error
    return {"nvcc": nvcc, "torch_cuda": torch.version.cuda}


def nvcc_kernel(context: Context) -> Details:
    """Compile and link as torch's extensions do, but without torch's headers, which take most of a minute."""
    import torch

    home, wanted = cuda_home(), targets(context)
    source, code, library = (context.work / f"kernel.{suffix}" for suffix in ("cu", "o", "so"))
    source.write_text(_KERNEL)
    numbers = [target.replace(".", "") for target in wanted]
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    flags += ["-ccbin", os.environ["CC"]] if len(os.environ.get("CC", "").split()) == 1 else []
    run([home / "bin" / "nvcc", *flags, f"-I{home}/include", "-Xcompiler", "-fPIC", "-c", source, "-o", code])
    folder = home / ("lib64" if (home / "lib64").exists() else "lib")
    linker = shlex.split(os.environ.get("CXX") or "c++")
    run([*linker, "-shared", code, f"-L{folder}", f"-Wl,-rpath,{folder}", "-lcudart", "-o", library])
    held = require_code("a kernel that nvcc has just built", library, wanted, "")
    launch = ctypes.CDLL(str(library)).launch
    if context.on_gpu:
        from .device import start

        values = torch.ones(1000, device=start(context))
        launch.restype = ctypes.c_char_p
        error = launch(ctypes.c_void_p(values.data_ptr()), ctypes.c_int(values.numel()))
        require(not error, f"CUDA error: {error.decode()}")
        require(
            values.tolist() == list(range(1, 1001)), "a kernel that nvcc has just built gives wrong numbers"
        )
    return {"targets": wanted, "code": held, "ran": context.on_gpu}
