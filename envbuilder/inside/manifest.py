"""What an environment held when it was installed, file by file, and how it has drifted since."""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .layout import MANIFEST

_LARGE = 1 << 20
_NAMED = 3


class FileState(NamedTuple):
    content: str  # a SHA-256, or "-> target" for a link
    stamp: str  # changes with any write: ctime cannot be set back


if TYPE_CHECKING:  # Python 3.8 runs this too
    Files = dict[str, FileState]
    Vouched = dict[tuple[int, int, int, int], str]  # (device, inode, size, mtime) -> SHA-256


def sha256_of(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    folders = [""]
    while folders:
        relative = folders.pop()
        # Through a descriptor, so that no stat looks up the whole path again.
        descriptor = os.open(f"{top}/{relative}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        yield relative + entry.name, entry.stat(follow_symlinks=False)
                    elif entry.name != "__pycache__":
                        folders.append(f"{relative}{entry.name}/")
        finally:
            os.close(descriptor)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _identity(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def untouched(prefix: Path) -> Vouched:
    """The files that nothing has written to, or linked, since the manifest was."""
    recorded = read(prefix)[1]
    return {
        _identity(status): recorded[name].content
        for name, status in _walk(str(prefix))
        if name in recorded and recorded[name].stamp == _stamp(status)
    }


def scan(prefix: Path, known: Mapping[str, FileState] | None = None, vouched: Vouched | None = None) -> Files:
    """Hash every file, except those whose stamp is still the one in `known`, and those vouched for."""
    files: Files = {}
    pending = []
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for name, status in _walk(str(prefix)):
            stamp = _stamp(status)
            path = f"{prefix}/{name}"
            if known and name in known and known[name].stamp == stamp:
                files[name] = known[name]
            elif vouched and _identity(status) in vouched:
                files[name] = FileState(vouched[_identity(status)], stamp)
            elif stat.S_ISLNK(status.st_mode):
                files[name] = FileState(f"-> {os.readlink(path)}", stamp)
            elif not stat.S_ISREG(status.st_mode):
                files[name] = FileState("special", stamp)
            elif status.st_size > _LARGE:
                pending.append((name, stamp, pool.submit(sha256_of, path)))
            elif name != MANIFEST:
                files[name] = FileState(sha256_of(path), stamp)
        files.update((name, FileState(future.result(), stamp)) for name, stamp, future in pending)
    files.pop(MANIFEST, None)
    return files


def write(prefix: Path, digest: str, files: Files) -> None:
    path = prefix / MANIFEST
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / "__pycache__/manifest.partial"  # a place that scans pass over
    partial.parent.mkdir(exist_ok=True)
    partial.write_text(json.dumps({"digest": digest, "files": files}), encoding="utf-8")
    partial.replace(path)


def read(prefix: Path) -> tuple[str | None, Files]:
    try:
        document = json.loads((prefix / MANIFEST).read_bytes())
        return document["digest"], {name: FileState(*entry) for name, entry in document["files"].items()}
    except (OSError, ValueError, KeyError, TypeError):
        return None, {}


def wheel_records(prefix: Path) -> Iterator[tuple[str, str, str]]:
    """(distribution, file, SHA-256) as each wheel's RECORD has them. conda's own distributions are left out."""
    for site in {path.resolve() for path in prefix.glob("lib/python*/site-packages")}:
        relative = site.relative_to(prefix.resolve())
        for record in site.glob("*.dist-info/RECORD"):
            installer = record.with_name("INSTALLER")
            if not installer.exists() or installer.read_text().strip() not in ("uv", "pip"):
                continue
            distribution = record.parent.name.partition("-")[0]
            for row in csv.reader(record.read_text("utf-8").splitlines()):
                if len(row) > 1 and row[1].startswith("sha256="):
                    value = row[1][7:]  # a few wheels write it in hex
                    sha256 = value if len(value) == 64 else base64.urlsafe_b64decode(value + "==").hex()
                    yield distribution, os.path.normpath(f"{relative}/{row[0]}"), sha256


def damaged_wheels(prefix: Path, files: Files) -> set[str]:
    """The distributions with a file that is not what their RECORD says. Two may share a file."""
    wrong: dict[str, set[str]] = {}
    right = set()
    for distribution, name, sha256 in wheel_records(prefix):
        if "/__pycache__/" in name or (name in files and files[name].content == sha256):
            right.add(name)
        else:
            wrong.setdefault(name, set()).add(re.sub(r"[-_.]+", "-", distribution).lower())
    return {owner for name, owners in wrong.items() if name not in right for owner in owners}


def _owners(prefix: Path) -> dict[str, str]:
    owners: dict[str, str] = {}
    try:
        for path in prefix.glob("conda-meta/*.json"):
            package = json.loads(path.read_bytes())
            owners.update(dict.fromkeys(package.get("files", ()), package["name"]))
        owners.update((name, distribution) for distribution, name, _ in wheel_records(prefix))
    except (OSError, ValueError, KeyError):
        pass  # the damaged record is itself listed as drift
    return owners


def changes(recorded: Files, found: Files) -> dict[str, list[str]]:
    """The files that were "changed", "removed" and "added"; a kind with none is left out."""
    kinds = {
        "changed": [
            n for n, entry in found.items() if n in recorded and recorded[n].content != entry.content
        ],
        "removed": list(recorded.keys() - found.keys()),
        "added": list(found.keys() - recorded.keys()),
    }
    return {kind: sorted(names) for kind, names in kinds.items() if names}


def describe(prefix: Path, kinds: Mapping[str, list[str]]) -> list[str]:
    """One line for each package and kind of change."""
    owners = _owners(prefix) if kinds else {}
    lines = []
    for kind, names in kinds.items():
        groups = defaultdict(list)
        for name in names:
            inside = name.partition("/site-packages/")[2]
            guess = inside.partition("/")[0].partition("-")[0] or "the environment"
            groups[owners.get(name, guess)].append(inside or name)
        for owner, group in groups.items():
            more = f" and {len(group) - _NAMED} more" if len(group) > _NAMED else ""
            lines.append(f"{owner}: {kind} {', '.join(group[:_NAMED])}{more}")
    return lines


def drift(prefix: Path, *, just_installed: bool = False) -> list[str]:
    """Every difference from the manifest. It reads every file, but for those that an install has just hashed."""
    digest, recorded = read(prefix)
    if digest is None:
        return [f"{MANIFEST} is missing or damaged"]
    return describe(prefix, changes(recorded, scan(prefix, recorded if just_installed else None)))
