"""The parts of the cache, their sizes, and clearing them."""

import contextlib
import os
import shlex
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from envbuilder.support.errors import Unavailable
from envbuilder.support.paths import cache_dir

# Clearing touches these folders only, so a cache placed among someone's files is safe.
PARTS = {
    "conda": "conda-packages",
    "wheels": "wheel-packages",
    "sources": "source-archives",
    "built": "built-wheels",
    "logs": "certify-logs",
}
# Environments of 0.1 have hard links to every file directly under these parts, so those may have been changed.
_UNLINKED = {"conda": "2", "wheels": "2"}
_UMASK = os.umask(0o022)
os.umask(_UMASK)


def others_bits() -> int:
    """What others may do in a cache that someone has opened to them: 0o070 for a group, 0o077 for all, or 0."""
    if sys.platform == "win32" or not cache_dir().is_dir():
        return 0
    status = cache_dir().stat()
    # Under umask 002 every folder is writable by its group, which is then the user's own.
    on_purpose = status.st_mode & stat.S_ISGID or _UMASK & 0o020 or status.st_uid != os.getuid()
    return 0o077 if status.st_mode & 0o002 else 0o070 if status.st_mode & 0o020 and on_purpose else 0


def open_to_group(*paths: str | Path) -> None:
    """In a group's cache, give the others this user's own access, whatever the umask."""
    bits, group = others_bits(), cache_dir().stat().st_gid
    for path in paths if bits else ():
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            wanted = status.st_mode | (status.st_mode >> 6 & 7) * 0o011 & bits
            if status.st_uid == os.getuid() and not stat.S_ISLNK(status.st_mode):
                if wanted != status.st_mode:
                    os.chmod(path, wanted)
                if status.st_gid != group:
                    os.chown(path, -1, group)


def open_all() -> None:
    for folder in PARTS.values() if others_bits() else ():
        for parent, _, names in os.walk(cache_dir() / folder):
            own = Path(parent).parent.name == "binaries"  # one user's environments link to these
            open_to_group(parent, *(() if own else (f"{parent}/{name}" for name in names)))


def part(name: str) -> Path:
    path = cache_dir() / PARTS[name] / _UNLINKED.get(name, "")
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        open_to_group(cache_dir() / PARTS[name], path)
    return path


def sizes() -> dict[str, int]:
    """Bytes in each part. Environments hard-link these files, so clearing can free less."""
    return {name: sum(_file_sizes(cache_dir() / folder)) for name, folder in PARTS.items()}


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a running make may remove it
                yield os.lstat(os.path.join(parent, name)).st_size


def denied(path: Path, reason: str = "Permission denied") -> Unavailable:
    """Whose it is, and the way on."""
    existing = next(place for place in (path.absolute(), *path.absolute().parents) if os.path.lexists(place))
    whose = ""
    with contextlib.suppress(OSError, KeyError, NotImplementedError):
        whose = f" {existing} is {stat.filemode(existing.stat().st_mode)} and belongs to user {existing.stat().st_uid}."
        whose = f"{whose.rpartition(' user ')[0]} {existing.owner()}."
    hint = "Choose a folder that you can write to, or ask its owner for access."
    if path.absolute().is_relative_to(cache_dir()):
        top = shlex.quote(str(cache_dir()))
        hint = (
            "Set ENVBUILDER_CACHE_DIR to a folder of your own. To share this cache with a group, its owner runs: "
            f"chgrp -R GROUP {top} && chmod -R g+rwX {top} && chmod g+s {top}"
        )
    return Unavailable(f"{reason}: {path}.{whose}", hint=hint)


def require_locks(folder: Path, hint: str) -> None:
    """Lustre has none unless it is mounted with `flock`, and NFS none without its lock daemon."""
    if sys.platform == "win32":
        return
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise Unavailable(
                f"The file system of {folder} has no file locks ({error.strerror}), which keep two makes apart.",
                hint=f"{hint} Or ask for it to be mounted with the option `flock`.",
            ) from None


@contextlib.contextmanager
def in_use(*, alone: bool = False) -> Iterator[None]:
    """Any number of makes share the cache. Clearing needs it alone, and does not wait."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    cache_dir().mkdir(parents=True, exist_ok=True)
    with (cache_dir() / "envbuilder.lock").open("a+") as file:
        open_to_group(file.name)
        require_locks(cache_dir(), "Set ENVBUILDER_CACHE_DIR to a folder on another file system.")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise Unavailable("Another envbuilder is using the cache.", hint="Let it finish first.") from None
        try:
            yield
        finally:
            open_all()


def clear(names: Iterable[str] = PARTS) -> None:
    """Made environments keep working: they hold their own links to the files."""
    with in_use(alone=True):
        for name in names:
            # Renamed first: a clear that is cut short must not leave half a package in service.
            doomed = cache_dir() / f"{PARTS[name]}.removing"
            if doomed.exists():
                shutil.rmtree(doomed)
            with contextlib.suppress(FileNotFoundError):
                (cache_dir() / PARTS[name]).rename(doomed)
                shutil.rmtree(doomed)
