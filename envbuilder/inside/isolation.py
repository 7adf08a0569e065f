"""Make a new prefix's files its own. uv and py-rattler fill it with hard links into their caches.

Only large binaries stay shared: nobody edits them, and they are nine tenths of the bytes.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import manifest

_BINARY_NAME = re.compile(r"\.(so(\.\d+)*|a)$")
_BINARY_START = (b"\x7fELF", b"!<ar", b"\x09\x01\x02\xde")  # the last is glibc's archive of compiled locales
_BATCH = 500


def _umask() -> int:
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


def is_large_binary(path: str, size: int) -> bool:
    if size <= manifest.LARGE:
        return False
    with open(path, "rb", buffering=0) as file:
        return bool(_BINARY_NAME.search(path)) or file.read(4) in _BINARY_START


def _copy_over(path: str, status: os.stat_result, mode: int) -> manifest.FileState:
    """Nothing runs in the prefix yet, so the link can go first. That is quicker than a rename."""
    digest, source = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        os.unlink(path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as copy:
            left = status.st_size
            while left > 0 and (chunk := os.read(source, min(left, 1 << 20))):
                digest.update(chunk)
                copy.write(chunk)
                left -= len(chunk)
            copy.flush()
            os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
            return manifest.state(digest.hexdigest(), os.fstat(copy.fileno()))
    finally:
        os.close(source)


def copy_shared_files(prefix: Path, known: manifest.Files) -> manifest.Files:
    """Give each linked file a copy of its own, and all the modes of this user's umask. Returns the copies' states."""
    mask = _umask()

    def copy_batch(batch: list[tuple[str, os.stat_result]]) -> manifest.Files:
        copied = {}
        for name, status in batch:
            path, mode = f"{prefix}/{name}", (0o777 if status.st_mode & 0o100 else 0o666) & ~mask
            if not status.st_mode & 0o400 and status.st_uid == os.getuid():  # a chmod through another link
                os.chmod(path, 0o644)
            if stat.S_ISDIR(status.st_mode):
                if status.st_mode & mask:  # the installers have a group's umask in a group's cache
                    os.chmod(path, status.st_mode & ~mask)
            elif status.st_nlink > 1 and "/__pycache__/" in name:
                os.unlink(path)  # it is compiled afresh
            elif is_large_binary(path, status.st_size):
                continue
            elif status.st_nlink > 1:
                copied[name] = _copy_over(path, status, mode)
            elif stat.S_IMODE(status.st_mode) != mode and name not in known:
                os.chmod(path, mode)
        return copied

    found = [entry for entry in manifest.walk(prefix, everything=True) if not stat.S_ISLNK(entry[1].st_mode)]
    found.append((".", prefix.stat()))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        batches = pool.map(copy_batch, (found[n : n + _BATCH] for n in range(0, len(found), _BATCH)))
        return {name: state for batch in batches for name, state in batch.items()}


def _package_mode(cache: Path, content: str, status: os.stat_result) -> int:
    """Noted when the cache first has this content, which is before any environment could change it."""
    note = cache / "executable" / content
    if not note.exists():
        note.parent.mkdir(exist_ok=True)
        partial = note.with_suffix(f".{os.urandom(4).hex()}")
        partial.write_text("yes" if status.st_mode & 0o100 else "no")
        partial.replace(note)
    return 0o644 if note.read_text() == "no" else 0o755


def _link_to_own_copy(path: Path, kept: Path, vouched: manifest.Vouched) -> None:
    """`kept` is this user's one copy of the file, named by its hash."""
    try:
        status = kept.stat()
        content = vouched.get(manifest.identity(status)) or manifest.sha256_of(kept)
        sound = status.st_uid == os.getuid() and content == kept.name
    except OSError:
        sound = False
    if not sound:
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, kept.with_suffix(f".{os.urandom(4).hex()}")).replace(kept)
    path.unlink()
    os.link(kept, path)
    vouched[manifest.identity(kept.stat())] = kept.name


def settle_binaries(
    prefix: Path, files: manifest.Files, cache: Path, vouched: manifest.Vouched, *, group: bool
) -> None:
    """Give the large binaries their package's mode, and share none with another user. Updates `files`.

    No environment links to a group's cache: a chmod there would shut the other users out of it.
    """
    settled = {}
    for name, state in files.items():
        if state.is_large and is_large_binary(
            f"{prefix}/{name}", (status := (prefix / name).lstat()).st_size
        ):
            mode = _package_mode(cache, state.content, status)
            if status.st_nlink > 1 and (group or status.st_uid != os.getuid()):
                kept = cache / "binaries" / str(os.getuid()) / state.content
                if not (kept.exists() and kept.samefile(prefix / name)):
                    _link_to_own_copy(prefix / name, kept, vouched)
            if stat.S_IMODE((prefix / name).stat().st_mode) != mode:
                (prefix / name).chmod(mode)
            settled[name] = state.content
    files.update((name, manifest.state(content, (prefix / name).stat())) for name, content in settled.items())


def evict(cache: Path, prefix: Path, spoiled: manifest.Files) -> None:
    """uv also keeps files by their content, where `uv cache clean` leaves them for the next download to link to."""
    sizes = {(prefix / name).stat().st_size for name in spoiled}
    contents = {state.content for state in spoiled.values()}
    for path in cache.glob("files-v*/*/*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size in sizes and manifest.sha256_of(path) in contents:
                path.unlink()
