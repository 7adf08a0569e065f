"""Join conda's nvcc and the headers and libraries of torch's NVIDIA wheels into one CUDA_HOME.

Run after the wheels are installed. It can be run again, and every link is relative.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from . import activation, arch


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))


def _merge(folder: Path, into: Path) -> None:
    """Link each entry that `into` does not have yet."""
    for entry in sorted(folder.glob("*")):
        if not entry.name.startswith("__") and not os.path.lexists(into / entry.name):
            _link(into / entry.name, entry)


def _keep_cudnn_home(site: Path) -> None:
    """Without these links, cuDNN takes parts of itself, or NVRTC, from the host."""
    nvidia = site / "nvidia"
    for record in site.glob("nvidia_cudnn*.dist-info"):
        # It opens libcudnn_graph.so.9.1.0 in preference to libcudnn_graph.so.9, which is all that its wheel has.
        major, minor, patch = record.stem.partition("-")[2].split(".")[:3]
        for library in nvidia.glob(f"cudnn/lib/libcudnn_*.so.{major}"):
            _link(library.with_name(f"{library.name}.{minor}.{patch}"), library)
    if (nvidia / "cuda_nvrtc").is_dir() and not (nvidia / "nvrtc").exists():
        _link(nvidia / "nvrtc", nvidia / "cuda_nvrtc")  # the name in cuDNN 9.1's search path


def assemble(prefix: Path, site: Path) -> None:
    home, target = prefix / "cuda", prefix / "targets" / arch.CUDA_TARGET
    shutil.rmtree(home, ignore_errors=True)
    _link(home / "bin", prefix / "bin")
    _link(home / "lib", home / "lib64")
    if (prefix / "nvvm").is_dir():
        _link(home / "nvvm", prefix / "nvvm")
    _keep_cudnn_home(site)
    wheels = sorted(path for path in site.glob("nvidia/*") if path.is_dir() and not path.is_symlink())
    # Headers: nvcc's own first, since they must match the compiler.
    for folder in (target, *wheels):
        _merge(folder / "include", home / "include")
    # Libraries: the wheels' first, since those are the ones that torch loads.
    for library in (path for wheel in wheels for path in sorted(wheel.glob("lib/lib*.so*"))):
        for name in (library.name, library.name.partition(".so")[0] + ".so"):
            _link(home / "lib64" / name, library)
            # gcc and Python put the prefix's lib/ on every op's search path, at link time and at run time.
            _link(prefix / "lib" / name, library)
    _merge(target / "lib", home / "lib64")
    folders = [path for path in (*(wheel / "lib" for wheel in wheels), site / "torch/lib") if path.is_dir()]
    listing = prefix / activation.LIBRARY_FOLDERS
    listing.parent.mkdir(parents=True, exist_ok=True)
    listing.write_text("".join(f"{folder.relative_to(prefix)}\n" for folder in folders))
