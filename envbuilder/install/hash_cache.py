"""Spare a new environment from hashing the files that it shares with a recent one.

Linking a file changes its ctime, so only the environment that linked it last can show that nobody has written to it.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from envbuilder.inside.checks import manifest
from envbuilder.support import cache
from envbuilder.support.files import write_text

_REMEMBERED = 3


def _recent() -> list[str]:
    try:
        return [str(path) for path in json.loads((cache.part("wheels") / "recent.json").read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def remember(prefix: Path) -> None:
    recent = [str(prefix), *filter(lambda path: Path(path, manifest.MANIFEST).exists(), _recent())]
    write_text(cache.part("wheels") / "recent.json", json.dumps(recent[:_REMEMBERED]))


def untouched_files() -> manifest.Vouched:
    """Call this before linking anything."""
    vouched: manifest.Vouched = {}
    for path in _recent():
        with contextlib.suppress(OSError):
            vouched |= manifest.untouched(Path(path))
    return vouched
