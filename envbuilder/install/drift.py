"""Whether a prefix is still what its lock made of it."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from envbuilder.inside import layout, manifest
from envbuilder.install.wheel_cache import build_key
from envbuilder.lock.model import Lock
from envbuilder.support import cache
from envbuilder.support.files import write_text


@dataclass(frozen=True)
class Drift:
    problems: list[str]  # empty when the prefix can be used as it is
    foreign: list[str] = field(default_factory=list)  # files that someone added or changed
    drifted: bool = False  # it is no longer what its own lock made, so its certificate is void


def _builds(lock: Lock) -> list[str]:
    return sorted(build_key(lock, package) for package in lock.python if not package.is_wheel)


def _recent() -> list[str]:
    try:
        return [str(path) for path in json.loads((cache.part("wheels") / "recent.json").read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def remember(prefix: Path) -> None:
    recent = [str(prefix), *filter(lambda path: Path(path, layout.MANIFEST).exists(), _recent())]
    write_text(cache.part("wheels") / "recent.json", json.dumps(recent[:3]))


def untouched_files() -> "manifest.Vouched":
    """Spares a new environment from hashing the files that it shares with a recent one. Call it before linking any.

    Linking a file changes its ctime, so only the environment that linked it last can show that nobody wrote to it.
    """
    vouched: manifest.Vouched = {}
    for path in _recent():
        with contextlib.suppress(OSError):
            vouched |= manifest.untouched(Path(path))
    return vouched


def inspect(prefix: Path, lock: Lock) -> Drift:
    """Reads only the files that were touched since the last look."""
    digest, recorded = manifest.read(prefix)
    found = manifest.scan(prefix, recorded)
    if digest is None:
        return Drift(["its manifest is missing or damaged"], list(found), drifted=True)
    changes = manifest.changes(recorded, found)
    problems = manifest.describe(prefix, changes)
    moved = layout.was_moved(prefix)
    if digest != lock.digest:
        problems.insert(0, "it was made from another lock")
    elif moved:
        problems.insert(0, "it was moved or copied since it was made")
    elif layout.origin(prefix).get("builds") != _builds(lock):
        problems.insert(0, "its ops were built for another CPU")
    if not problems and found != recorded:  # a new hard link changes the stamps and nothing else
        manifest.write(prefix, digest, found)
    return Drift(problems, changes.get("changed", []) + changes.get("added", []), bool(changes) or moved)
