"""`run`: become a command in a folder's environment, if that is still the one of its lock."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from envbuilder.inside.activation import METADATA, activated, hold
from envbuilder.inside.layout import was_moved
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.progress import Reporter, typed
from envbuilder.workflow import inputs
from envbuilder.workflow.folder import Folder


def run(path: Path | None, words: Sequence[str]) -> None:
    """With no path, the folder is the nearest one above the current one."""
    if not words or not words[0]:
        raise BadInput("No command was given.", hint="For example: envbuilder run -- python train.py")
    folder = Folder(path) if path else Folder.above(Path.cwd())
    if not folder:
        raise BadInput(
            "Neither this folder nor any above it has a conda-lock.yml.",
            hint="Run `envbuilder make .` in your project, or name a folder: envbuilder run DIR -- COMMAND",
        )
    if not (folder.env / METADATA).is_dir():
        raise BadInput(
            f"{path or folder.root} holds no environment.", hint=f"Make one: {folder.make_command}"
        )
    if not folder.prefix or was_moved(folder.env):
        raise BadInput(
            f"{folder.root} was moved or copied since it was made.", hint=f"Run: {folder.make_command}"
        )
    if inputs.touched(folder, "locked") != [] and (stale := _stale(folder, folder.prefix)):
        raise Refused(f"The environment is out of date: {stale}.", hint=f"Run: {folder.make_command}")
    if edited := inputs.touched(folder, "requirements"):
        Reporter().say(f"note: {typed(edited[0])} has changed since the last `{folder.make_command}`.")
    if _failed(folder):
        Reporter().say(f"warning: this environment failed its checks; see {typed(folder.certificate_file)}")
    prefix = folder.prefix
    if (held := hold(prefix)) is not None:
        os.set_inheritable(held, True)
    try:
        process.replace_with(words, activated(prefix, os.environ))
    except OSError as error:
        raise BadInput(f"Cannot run {words[0]}: {error.strerror}.") from None


def _failed(folder: Folder) -> bool:
    """Not graded again, which would slow every start: it decides nothing."""
    try:
        return bool(json.loads(folder.certificate_file.read_bytes())["level"] == "failed")
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _stale(folder: Folder, prefix: Path) -> str | None:
    from envbuilder.inside import manifest

    if not (lock := folder.read_lock()):
        return f"{typed(folder.lock_file)} is gone"
    if lock.digest != manifest.read(prefix)[0]:
        return f"{typed(folder.lock_file)} has changed since it was made"
    return next((f"{typed(path)} has changed" for path in inputs.changed_files(lock).values()), None)
