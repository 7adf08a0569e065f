"""The variables that make an environment use its own toolchain and libraries.

A copy of this file lies in each environment's site-packages. A .pth file calls `on_start`, so a Python that
nobody activated (a Jupyter kernel, a DeepSpeed worker reached over ssh) has them too, and `activate` runs it as a
script. Every start of Python imports it, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

MODULE = "_envbuilder_hook"
ACTIVE = "ENVBUILDER_PREFIX"
METADATA = "share/envbuilder"  # layout.py has the files that this one does not read
LIBRARY_FOLDERS = f"{METADATA}/library-folders.txt"
GPU_TARGETS = f"{METADATA}/gpu-targets.txt"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def _ahead(ours: list[str], theirs: str | None) -> str:
    return ":".join(dict.fromkeys(filter(None, [*ours, *(theirs or "").split(":")])))


def _library_path(prefix: str, theirs: str) -> str:
    """Ours go first, so a host's CUDA cannot shadow them. The host's stay, since its driver may be among them."""
    try:
        with open(f"{prefix}/{LIBRARY_FOLDERS}", encoding="utf-8") as file:
            ours = [f"{prefix}/{folder}" for folder in file.read().split()]
    except FileNotFoundError:
        ours = []
    # A toolkit's stub of libcuda would hide the driver.
    return _ahead(
        ours, ":".join(path for path in theirs.split(":") if not path.rstrip("/").endswith("/stubs"))
    )


def variables(prefix: str, environ: Mapping[str, str]) -> dict[str, str | None]:
    """What to change in `environ`. None unsets."""
    cuda = f"{prefix}/cuda"
    changes: dict[str, str | None] = {
        ACTIVE: prefix,
        "PATH": _ahead([f"{prefix}/bin"], environ.get("PATH") or os.defpath),
        "CUDA_HOME": cuda,
        "CUDA_PATH": cuda,
        "CUDACXX": f"{cuda}/bin/nvcc",
        "CC": f"{prefix}/bin/gcc",
        "CXX": f"{prefix}/bin/g++",
        "CPATH": _ahead([f"{cuda}/include", f"{prefix}/include"], environ.get("CPATH")),
        # Link time only: triton and async_io link -lcuda, which a host without a driver lacks.
        "LIBRARY_PATH": _ahead(
            [f"{cuda}/lib64", f"{prefix}/lib", f"{cuda}/lib64/stubs"], environ.get("LIBRARY_PATH")
        ),
        "PYTHONNOUSERSITE": "1",
        "PYTHONHOME": None,
        "PYTORCH_NVCC": None,
        "NVCC_CCBIN": None,
    }
    # Left alone when empty: the wheels then find each other, and no other program is affected.
    if environ.get("LD_LIBRARY_PATH"):
        changes["LD_LIBRARY_PATH"] = _library_path(prefix, environ["LD_LIBRARY_PATH"])
    return changes


def activated(prefix: Path, environ: Mapping[str, str]) -> dict[str, str]:
    merged = {**environ, **variables(str(prefix.absolute()), environ)}
    return {name: value for name, value in merged.items() if value is not None}


def _own_prefix() -> str:
    return os.path.abspath(os.path.join(os.path.dirname(__file__), "../../.."))


def _default_targets(prefix: str) -> None:
    """With no GPU to ask, torch's op builder fails on an empty list. Give it the lock's targets."""
    if "TORCH_CUDA_ARCH_LIST" in os.environ or any(map(os.path.exists, _GPU_DEVICES)):
        return
    try:
        with open(f"{prefix}/{GPU_TARGETS}", encoding="utf-8") as file:
            os.environ["TORCH_CUDA_ARCH_LIST"] = file.read()
    except OSError:
        return  # still being installed


def _load_cxx_runtime(prefix: str) -> None:
    """Whichever libstdc++ loads first serves the whole process. Some torch wheels would pick the host's, which
    can be older than the ops need."""
    library = f"{prefix}/lib/libstdc++.so.6"
    if os.path.exists(library):
        import _ctypes  # a tenth of the time that ctypes takes

        _ctypes.dlopen(library, os.RTLD_LOCAL)


def on_start() -> None:
    prefix = _own_prefix()
    _load_cxx_runtime(prefix)
    _default_targets(prefix)
    if ACTIVE in os.environ and os.path.realpath(os.environ[ACTIVE]) == os.path.realpath(prefix):
        return  # activated: whatever the user set since then stands
    for name, value in variables(prefix, os.environ).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if sys.prefix != sys.base_prefix:  # a venv on top keeps its own `python` first
        os.environ["PATH"] = _ahead([f"{sys.prefix}/bin"], os.environ["PATH"])
    user_site = getattr(sys.modules.get("site"), "USER_SITE", None)
    own_site = os.path.dirname(__file__)
    if user_site in sys.path and own_site in sys.path:  # ~/.local, and whatever its .pth files added
        del sys.path[sys.path.index(user_site) : sys.path.index(own_site)]


def _print_shell(prefix: str) -> None:
    """Shell code that activates, and defines `deactivate` to put everything back."""
    from shlex import quote

    def assign(name: str, value: str | None) -> str:
        return f"unset {name}" if value is None else f"export {name}={quote(value)}"

    changes = variables(prefix, os.environ)
    undo = [assign(name, os.environ.get(name)) for name in changes]
    print("deactivate() {", *undo, "unset -f deactivate", "hash -r 2>/dev/null", "}", sep="\n")
    print(*(assign(name, value) for name, value in changes.items()), sep="\n")


if __name__ == "__main__":
    _print_shell(_own_prefix())
