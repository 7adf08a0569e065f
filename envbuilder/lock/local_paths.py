"""A project's lock names its local files by relative addresses, so that it is the same in every clone."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from envbuilder.support import git

_ABSOLUTE = re.compile(r"file://(/[^\s\"'\\#?]*)")
_RELATIVE = re.compile(r"file:(\.\.?(?:/[^\s\"'\\#?]*)?)")


def relative(text: str, folder: Path) -> str:
    """Only within the repository and beside it: what lies further off does not move with a clone."""
    own, top = folder.parts[1:], (git.top(folder) or folder).parts[1:]

    def rewrite(found: re.Match[str]) -> str:
        parts = found[1].split("/")[1:]
        shared = 0
        while shared < min(len(own), len(parts)) and unquote(parts[shared]) == own[shared]:
            shared += 1
        if shared < max(1, len(top) - 1):
            return found[0]
        return "file:" + "/".join([*([".."] * (len(own) - shared) or ["."]), *parts[shared:]])

    return _ABSOLUTE.sub(rewrite, text)


def absolute(text: str, folder: Path) -> str:
    base = folder.as_uri().removeprefix("file://")
    return _RELATIVE.sub(lambda found: "file://" + posixpath.normpath(f"{base}/{found[1]}"), text)
