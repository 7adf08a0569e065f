"""The files that an environment was made from, so that `run` can tell cheaply when it is out of date."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from envbuilder.support.files import MEBIBYTE, write_text
from envbuilder.workflow.folder import Folder

if TYPE_CHECKING:
    from envbuilder.lock.model import Lock


def _local_files(lock: "Lock") -> dict[str, tuple[Path, str]]:
    """The wheels and sdists that it takes from this machine's disk, and their SHA-256."""
    return {
        package.name: (Path(unquote(urlsplit(package.url).path)), package.sha256)
        for package in lock.python
        if package.source == "url" and package.url.startswith("file:")
    }


def _fingerprint(path: Path) -> str | None:
    try:
        if (stat := path.stat()).st_size > 4 * MEBIBYTE:
            return f"{stat.st_size} {stat.st_ctime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def record(folder: Folder, lock: "Lock", requirements: Iterable[Path]) -> None:
    locked = [folder.lock_file, *(path for path, _ in _local_files(lock).values())]
    groups = {"locked": locked, "requirements": requirements}
    found = {
        name: {str(path.absolute()): _fingerprint(path) for path in paths} for name, paths in groups.items()
    }
    write_text(folder.inputs_file, json.dumps(found))


def touched(folder: Folder, group: str) -> list[Path] | None:
    """Those of "locked" or of "requirements" that may differ from what they were. None when that is not known."""
    try:
        recorded = json.loads(folder.inputs_file.read_bytes())[group]
    except (OSError, ValueError, KeyError):
        return None
    return [Path(name) for name, was in recorded.items() if _fingerprint(Path(name)) != was]


def changed_files(lock: "Lock") -> dict[str, Path]:
    """By package, the local files that are no longer the locked ones. One that is gone may be in the cache."""
    if not (files := _local_files(lock)):
        return {}
    from envbuilder.inside.manifest import sha256_of

    return {name: path for name, (path, was) in files.items() if path.is_file() and sha256_of(path) != was}
