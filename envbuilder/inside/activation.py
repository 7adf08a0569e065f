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
    from collections.abc import Iterable, Mapping
    from pathlib import Path

MODULE = "_envbuilder_hook"
ACTIVE = "ENVBUILDER_PREFIX"
METADATA = "share/envbuilder"  # layout.py has the files that this one does not read
LIBRARY_FOLDERS = f"{METADATA}/library-folders.txt"
GPU_TARGETS = f"{METADATA}/gpu-targets.txt"
CONDA_SCRIPTS = "etc/conda/activate.d"
CONDA_VARIABLES = f"{METADATA}/conda-variables"  # what those set
IN_USE = LIBRARY_FOLDERS  # any file that every environment has: a running job holds a lock on it
OFD_GETLK, _OFD_SETLK = 36, 37  # these locks pass through exec, and NFS shows them to other nodes
WHOLE_FILE = bytes(32)  # a `struct flock` for reading
IMAGE_PREFIX = "/opt/envbuilder"
# Where torch, triton, DeepSpeed and the driver write, each under HOME unless its variable says otherwise.
_CACHES = {
    "TRITON_HOME": ".triton",
    "TRITON_CACHE_DIR": ".triton",
    "TORCH_EXTENSIONS_DIR": ".cache/torch_extensions",
    "PYTORCH_KERNEL_CACHE_PATH": ".cache/torch",
    "CUDA_CACHE_PATH": ".nv",
}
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


def _conda_variables(prefix: str) -> dict[str, str]:
    try:
        with open(f"{prefix}/{CONDA_VARIABLES}", "rb") as file:
            return dict(pair.partition("=")[::2] for pair in os.fsdecode(file.read()).split("\0") if pair)
    except FileNotFoundError:
        return {}


def variables(prefix: str, environ: Mapping[str, str]) -> dict[str, str | None]:
    """What to change in `environ`. None unsets."""
    cuda = f"{prefix}/cuda"
    changes: dict[str, str | None] = {
        **_conda_variables(prefix),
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
    merged = {**environ, **variables(os.path.realpath(prefix), environ)}
    return {name: value for name, value in merged.items() if value is not None}


def hold(prefix: str | Path) -> int | None:
    """Tells `make` not to remove the environment while this process lives."""
    import fcntl

    try:
        descriptor = os.open(f"{prefix}/{IN_USE}", os.O_RDONLY)
        fcntl.fcntl(descriptor, _OFD_SETLK, WHOLE_FILE)
    except OSError:
        return None
    return descriptor


def _can_write(path: str) -> bool:
    while not os.path.lexists(path):
        path = os.path.dirname(path) or "."
    return os.access(path, os.W_OK)


def _scratch_home() -> str | None:
    for scratch in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm"):
        folder = f"{scratch}/home-{os.getuid()}"
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.lstat(folder).st_uid == os.getuid():  # the node's other users have the same /tmp
                return folder
        except OSError:
            continue
    return None


def _serve_any_user(prefix: str) -> None:
    """torch asks for the user's name, and DeepSpeed and triton write under HOME as they are imported."""
    if not (os.environ.get("USER") or os.environ.get("LOGNAME")):
        import pwd

        try:
            pwd.getpwuid(os.getuid())
        except KeyError:
            os.environ["USER"] = f"uid{os.getuid()}"
    if prefix == IMAGE_PREFIX and not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = _scratch_home() or os.environ.get("HOME", "/")
    home = os.path.expanduser("~")  # on a host it stays: the user's models and log-ins are there
    for name, folder in _CACHES.items():
        if name not in os.environ and not _can_write(f"{home}/{folder}") and (scratch := _scratch_home()):
            os.environ[name] = f"{scratch}/{name.lower()}"


def _stay_in(prefix: str, link: str) -> None:
    """`make` may point the link at another environment. This process and its children keep to this one."""

    def pinned(path: str) -> str:
        return prefix + path[len(link) :] if f"{path}/".startswith(f"{link}/") else path

    for paths in (sys.path, sys.modules["encodings"].__path__, sys.modules["site"].PREFIXES):
        paths[:] = map(pinned, paths)
    for name in (
        "prefix",
        "exec_prefix",
        "base_prefix",
        "base_exec_prefix",
        "executable",
        "_base_executable",
    ):
        setattr(sys, name, pinned(getattr(sys, name, "")))
    for name in variables(prefix, os.environ).keys() & os.environ.keys():
        os.environ[name] = ":".join(map(pinned, os.environ[name].split(":")))


def _restart_if_hidden(theirs: str) -> None:
    """A process reads LD_LIBRARY_PATH only as it starts. After `module load cuda`, torch would load the host's."""
    before, after = theirs.split(":"), os.environ["LD_LIBRARY_PATH"].split(":")

    def libraries(folders: Iterable[str]) -> set[str]:
        return {
            n for f in folders if os.access(f"{f}/.", os.R_OK) for n in os.listdir(f or ".") if ".so" in n
        }

    ours = libraries(set(after) - set(before))
    hidden = ours & libraries(before) or libraries(set(before) - set(after) - {""})  # the last are stubs
    starting = getattr(sys.modules["site"].__spec__, "_initializing", False)  # not a later `site.addsitedir`
    if (
        hidden
        and starting
        and hasattr(sys, "orig_argv")
        and os.path.realpath("/proc/self/exe") == os.path.realpath(sys.executable)
    ):
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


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
    prefix, active = os.path.realpath(_own_prefix()), os.environ.get(ACTIVE)
    is_active = bool(active and os.path.realpath(active) == prefix)
    theirs = os.environ.get("LD_LIBRARY_PATH")
    for link in {_own_prefix(), active if active and is_active else prefix} - {prefix}:
        _stay_in(prefix, link)
    if not is_active:  # or else whatever the user set since then stays
        _activate_self(prefix)
    if theirs and theirs != os.environ["LD_LIBRARY_PATH"]:
        _restart_if_hidden(theirs)
    if prefix == IMAGE_PREFIX:  # the image's ENV was written before these were known
        os.environ.update({**_conda_variables(prefix), **os.environ})
    hold(prefix)
    _load_cxx_runtime(prefix)
    _default_targets(prefix)
    _serve_any_user(prefix)


def _activate_self(prefix: str) -> None:
    for name, value in variables(prefix, os.environ).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if sys.prefix != sys.base_prefix:  # a venv on top keeps its own `python` first
        os.environ["PATH"] = _ahead([f"{sys.prefix}/bin"], os.environ["PATH"])
    user_site = getattr(sys.modules.get("site"), "USER_SITE", None)
    own_site = prefix + os.path.dirname(__file__)[len(_own_prefix()) :]
    if user_site in sys.path and own_site in sys.path:  # ~/.local, and whatever its .pth files added
        del sys.path[sys.path.index(user_site) : sys.path.index(own_site)]


def _print_shell(prefix: str) -> None:
    """Shell code that activates, and defines a function to put everything back."""
    from shlex import quote

    def assign(name: str, value: str | None) -> str:
        return f"unset {name}" if value is None else f"export {name}={quote(value)}"

    changes = variables(prefix, os.environ)
    undo = [assign(name, os.environ.get(name)) for name in changes]
    print("_envbuilder_undo() {", *undo, "}", sep="\n")
    print(*(assign(name, value) for name, value in changes.items()), sep="\n")


if __name__ == "__main__":
    # A prompt follows the link to the next environment. A script is a job, which stays where it started.
    follows = "i" in "".join(sys.argv[1:]) and not set(_own_prefix()) & set(" \t:;'\"$&()")
    _print_shell(_own_prefix() if follows else os.path.realpath(_own_prefix()))
