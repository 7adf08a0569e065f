"""The repository that a folder is in."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from envbuilder.support import process


def top(folder: Path) -> Path | None:
    return next((path for path in (folder, *folder.parents) if os.path.lexists(path / ".git")), None)


def exclude(folder: Path, names: Iterable[str]) -> None:
    """Ignore these names of `folder` in this clone alone, which changes no file of the user's."""
    if not (root := top(folder)) or not shutil.which("git"):
        return
    asked = process.run(["git", "-C", root, "rev-parse", "--git-path", "info/exclude"], capture=True)
    if not asked.ok:
        return
    file = root / asked.stdout.rstrip("\n")
    inside = "".join("/" + re.sub(r"[][*?\\]", r"\\\g<0>", part) for part in folder.relative_to(root).parts)
    had = file.read_bytes().splitlines() if file.exists() else []
    if lines := [line for name in names if (line := os.fsencode(f"{inside}/{name}")) not in had]:
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as stream:
            stream.write(b"\n".join([b"", b"# envbuilder", *lines, b""]))
