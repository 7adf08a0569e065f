"""Mend, as they are imported, two libraries that stop training on sound GPU hosts.

A copy of this file lies in each environment's site-packages, and a .pth file calls `on_start`. The libraries' own
files stay as their makers wrote them.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MODULE = "_envbuilder_gpu_fixes"


def _free_memory_without_nvml(module: Any) -> None:
    """DeepSpeed asks NVML, which refuses in a MIG container, by a number that it cannot get from a GPU's UUID."""
    accelerator = module.CUDA_Accelerator
    through_nvml = getattr(accelerator, "available_memory", None)
    if through_nvml is None:
        return

    def available_memory(self: Any, device_index: int | None = None) -> Any:
        try:
            return through_nvml(self, device_index)
        except (ValueError, getattr(module.pynvml, "NVMLError", ValueError)):
            return module.torch.cuda.mem_get_info(device_index)[0]

    accelerator.available_memory = available_memory


def _link_with_the_stub(module: Any) -> None:
    """triton 2 wants ldconfig and an unversioned libcuda.so, which many hosts lack. What it builds against the
    toolkit's stub still runs with the real driver."""
    prefix = os.path.abspath(os.path.join(os.path.dirname(__file__), "../../.."))
    if not os.environ.get("TRITON_LIBCUDA_PATH"):
        module.libcuda_dirs = lambda: [f"{prefix}/cuda/lib64/stubs"]


_FIXES = {
    "deepspeed.accelerator.cuda_accelerator": _free_memory_without_nvml,
    "triton.common.build": _link_with_the_stub,
}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _FIXES:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _FIXES[name](module)

            spec.loader.exec_module = exec_module
        return spec


def on_start() -> None:
    sys.meta_path.insert(0, _Finder)
