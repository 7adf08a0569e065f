"""The parts of the cache, their sizes, and clearing them."""

import contextlib
import os
import shutil
import sys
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


def part(name: str) -> Path:
    path = cache_dir() / PARTS[name]
    path.mkdir(parents=True, exist_ok=True)
    return path


def sizes() -> dict[str, int]:
    """Bytes in each part. Environments hard-link these files, so clearing can free less."""
    return {name: sum(_file_sizes(cache_dir() / folder)) for name, folder in PARTS.items()}


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a running make may remove it
                yield os.lstat(os.path.join(parent, name)).st_size


@contextlib.contextmanager
def in_use(*, alone: bool = False) -> Iterator[None]:
    """Any number of makes share the cache. Clearing needs it alone, and does not wait."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    cache_dir().mkdir(parents=True, exist_ok=True)
    with (cache_dir() / "envbuilder.lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise Unavailable("Another envbuilder is using the cache.", hint="Let it finish first.") from None
        yield


def clear(names: Iterable[str] = PARTS) -> None:
    """Made environments keep working: they hold their own links to the files."""
    with in_use(alone=True):
        for name in names:
            # Renamed first: a clear that is cut short must not leave half a package in service.
            doomed = cache_dir() / f"{PARTS[name]}.removing"
            if doomed.exists():
                shutil.rmtree(doomed)
            part(name).rename(doomed)
            shutil.rmtree(doomed)
