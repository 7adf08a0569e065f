"""Whether a prefix is still what its lock made of it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from envbuilder.inside.checks import manifest
from envbuilder.install.activation import ORIGIN, origin, was_moved
from envbuilder.install.wheel_cache import build_key
from envbuilder.lock.model import Lock
from envbuilder.support.files import write_text


@dataclass(frozen=True)
class State:
    problems: list[str]  # empty when the prefix can be used as it is
    foreign: list[str] = field(default_factory=list)  # files that someone added or changed
    drifted: bool = False  # it is no longer what its own lock made, so its certificate is void


def _builds(lock: Lock) -> list[str]:
    return sorted(build_key(lock, package) for package in lock.python if not package.is_wheel)


def write_origin(prefix: Path, lock: Lock) -> None:
    write_text(prefix / ORIGIN, json.dumps({"prefix": str(prefix), "builds": _builds(lock)}))


def inspect(prefix: Path, lock: Lock) -> State:
    """Reads only the files that were touched since the last look."""
    digest, recorded = manifest.read(prefix)
    found = manifest.scan(prefix, recorded)
    if digest is None:
        return State(["its manifest is missing or damaged"], list(found), drifted=True)
    changes = manifest.changes(recorded, found)
    problems = manifest.describe(prefix, changes)
    moved = was_moved(prefix)
    if digest != lock.digest:
        problems.insert(0, "it was made from another lock")
    elif moved:
        problems.insert(0, "it was moved or copied since it was made")
    elif origin(prefix).get("builds") != _builds(lock):
        problems.insert(0, "its ops were built for another CPU")
    if not problems and found != recorded:  # a new hard link changes the stamps and nothing else
        manifest.write(prefix, digest, found)
    return State(problems, changes.get("changed", []) + changes.get("added", []), bool(changes) or moved)
