"""Every CUDA library in the process is the environment's own, the driver's aside."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import re
import sys
from pathlib import Path

from . import device, fatbin, prebuilt
from .context import Context, Details, Failure, package_folder, require, some

_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|cufile|curand|cusolver|cusparse|cupti|nccl|nvrtc|nvJitLink|nvToolsExt"
    r"|nvshmem|nvfatbin|torch|c10|bitsandbytes)[\w-]*\.so"
)


def _mapped() -> set[Path]:
    rows = [
        line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()
    ]
    return {Path(row[5]) for row in rows if len(row) == 6 and row[5].startswith("/")}


def _stem(path: Path) -> str:
    return path.name.partition(".so")[0]


def _load_what_training_loads(context: Context) -> None:
    """Other checks say why one of these does not load. Here it only matters what came with it."""
    from .quantised import cuda_library

    with contextlib.suppress(Failure, ImportError, OSError):
        ctypes.CDLL(str(cuda_library(context)))
    with contextlib.suppress(Failure, ImportError, OSError):
        for path in prebuilt.files(context).values():
            fatbin.read(path)
            ctypes.CDLL(str(path))
    if context.on_gpu:  # cuDNN's engines, cuSOLVER and NVRTC are opened at their first use
        device.start(context)
        for check in (device.conv2d, device.cusolver, device.nvrtc):
            with contextlib.suppress(Failure, RuntimeError):
                check(context)


def _shipped() -> set[Path]:
    """The libraries that came with a foreign torch. One built against the host's toolkit brings few."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [*(nvidia.submodule_search_locations or () if nvidia else ()), package_folder("torch") / "lib"]
    files = [path for folder in folders for path in Path(folder).rglob("lib*.so*")]
    return {path.resolve() for path in (*files, *Path(sys.prefix, "lib").glob("lib*.so*"))}


def own_libraries(context: Context) -> Details:
    _load_what_training_loads(context)
    mapped = _mapped()
    loaded = sorted(path for path in mapped if _CUDA_LIBRARY.match(path.name))
    require(loaded, "the loaded libraries cannot be read from /proc/self/maps")
    if context.lock:
        outside = [path for path in loaded if Path(sys.prefix).resolve() not in path.parents]
    else:
        shipped = _shipped()
        outside = [path for path in loaded if path not in shipped and _stem(path) in map(_stem, shipped)]
    require(
        not outside,
        f"loaded from outside the environment, shadowing its own: {some([str(path) for path in outside])}",
        "Take that folder off LD_LIBRARY_PATH and LD_PRELOAD, or unload the module that put it there.",
    )
    stubs = [str(path) for path in mapped if _stem(path) == "libcuda" and "stubs" in path.parts]
    require(not stubs, f"a stub library hides the driver: {some(stubs)}", "Take it off LD_LIBRARY_PATH.")
    return {"loaded": [str(path) for path in loaded]}
