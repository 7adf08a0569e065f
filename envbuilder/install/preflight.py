"""Say before any download why this machine or folder cannot hold an environment."""

import contextlib
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from envbuilder import host
from envbuilder.inside import arch
from envbuilder.lock.model import CondaPackage, Lock, PythonPackage
from envbuilder.lock.ops import load_ops
from envbuilder.support import cache
from envbuilder.support.errors import BadInput, Unavailable

# conda packages keep 255 bytes for the prefix inside their binaries.
LONGEST_PREFIX = 240
_UNSAFE = re.compile(r"[^\w./+@=-]")
_UNPACKED_PER_BYTE = {CondaPackage: 4.5, PythonPackage: 1.9}
_UNKNOWN_SIZE = {"torch": 500e6, "nvidia": 150e6}  # for an index that gives no sizes
_THREADS_NEEDED = 64
_LOCK_ONLY = "`envbuilder lock` works here; install that lock on a machine that fits."


def check_machine(glibc: str) -> None:
    if sys.platform != "linux" or platform.machine() != arch.MACHINE:
        system = f"{platform.system()} on {platform.machine()}"
        raise Unavailable(
            f"Environments need Linux on {arch.ARCH_NAME}, and this is {system}.", hint=_LOCK_ONLY
        )
    library, version = platform.libc_ver()
    if library != "glibc" or Version(version) < Version(glibc):
        found = f"glibc {version}" if library == "glibc" else "another C library"
        raise Unavailable(f"Environments need glibc {glibc} or newer, and this has {found}.", hint=_LOCK_ONLY)
    ops = load_ops()
    if lacking := set(ops.cpu_flags) - host.cpu_flags():
        raise Unavailable(
            f"The ops need an {ops.cpu} CPU; this lacks {', '.join(sorted(lacking))}.", hint=_LOCK_ONLY
        )


def check_prefix(prefix: Path) -> None:
    if (excess := len(os.fsencode(prefix)) - LONGEST_PREFIX) > 0:
        raise BadInput(
            f"The folder's path is {excess} bytes too long: conda's binaries hold a prefix of limited length.",
            hint="Choose a shorter --out, or set ENVBUILDER_ENVS_DIR to a short path.",
        )
    if unsafe := _UNSAFE.search(str(prefix)):
        raise BadInput(
            f"The folder's path holds {unsafe[0]!r}, which gcc and torch's op builder cannot cope with.",
            hint="Choose an --out, or set ENVBUILDER_ENVS_DIR to a folder, whose full path has "
            "only letters, digits and . / + @ = _ -",
        )


def check_surroundings(folder: Path | None = None) -> None:
    """Each of these would fail much later, with a message about something else."""
    if unsafe := re.search(r"\s", tempfile.gettempdir()):
        raise BadInput(
            f"The temporary folder, {tempfile.gettempdir()}, holds {unsafe[0]!r}, which breaks the compilers.",
            hint="Set TMPDIR to a folder without one, here and where you train.",
        )
    if (spare := _spare_threads()) is not None and spare < _THREADS_NEEDED:
        raise Unavailable(
            f"`ulimit -u` lets this user start only {max(spare, 0)} more processes and threads, "
            f"and the installers and checks need {_THREADS_NEEDED}.",
            hint="Raise it with `ulimit -u`, end other processes, or run this in a job on a compute node.",
        )
    existing = folder and next(path for path in (folder, *folder.parents) if path.exists())
    if existing and os.statvfs(existing).f_flag & os.ST_NOEXEC:
        raise Unavailable(
            f"{existing} is on a file system that is mounted noexec, so an environment there could not run.",
            hint="Choose another --out, or set ENVBUILDER_ENVS_DIR to a folder on another file system.",
        )


def _spare_threads() -> int | None:
    if sys.platform != "linux" or not os.getuid():  # root has no limit
        return None
    import resource

    limit, used = resource.getrlimit(resource.RLIMIT_NPROC)[0], 0
    for tasks in Path("/proc").glob("[0-9]*/task") if limit >= 0 else ():
        with contextlib.suppress(OSError):
            used += len(os.listdir(tasks)) if tasks.stat().st_uid == os.getuid() else 0
    return limit - used if limit >= 0 else None


def _seen(package: CondaPackage | PythonPackage) -> Path:
    return cache.part("conda" if isinstance(package, CondaPackage) else "wheels") / "seen" / package.sha256


def note_cached(lock: Lock) -> None:
    """Remember what the cache holds, so that the next estimate need not count it."""
    for path in map(_seen, lock.packages):
        with contextlib.suppress(PermissionError):  # another user's make is just writing it
            path.parent.mkdir(exist_ok=True)
            path.touch()


def check_disk(lock: Lock, folder: Path, more: int = 0) -> None:
    sizes = {
        p: (p.size or _UNKNOWN_SIZE.get(p.group, 1e6)) * _UNPACKED_PER_BYTE[type(p)] for p in lock.packages
    }
    whole, new = sum(sizes.values()), sum(size for p, size in sizes.items() if not _seen(p).exists())
    store = cache.part("wheels")
    # On one file system the environment is hard links, and a tenth more for building and bytecode.
    linked = store.stat().st_dev == folder.stat().st_dev
    for place, need in (
        {folder: new + whole / 10 + more}.items() if linked else {store: new, folder: whole * 1.1}.items()
    ):
        if (free := shutil.disk_usage(place).free) < need:
            raise Unavailable(
                f"Too little disk: about {need / 1e9:.2f} GB is needed at {place}, and {free / 1e9:.2f} GB is free.",
                hint="Free some space (see `envbuilder cache`), or choose another --out or ENVBUILDER_CACHE_DIR.",
            )
