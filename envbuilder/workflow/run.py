"""`run`: become a command in a folder's environment."""

import os
from collections.abc import Sequence
from pathlib import Path

from envbuilder.inside.activation import METADATA, activated
from envbuilder.inside.layout import was_moved
from envbuilder.support import process
from envbuilder.support.errors import BadInput
from envbuilder.workflow.folder import Folder


def run(path: Path, words: Sequence[str]) -> None:
    prefix, make = Folder(path).env, f"envbuilder make --out {path}"
    if not words or not words[0]:
        raise BadInput("No command was given.", hint=f"For example: envbuilder run {path} -- python")
    if not (prefix / METADATA).is_dir():
        raise BadInput(f"{path} holds no environment.", hint=f"Make one: {make}")
    if was_moved(prefix):
        raise BadInput(f"{path} was moved since it was made.", hint=f"Run: {make}")
    try:
        process.replace_with(words, activated(prefix, os.environ))
    except OSError as error:
        raise BadInput(f"Cannot run {words[0]}: {error.strerror}.") from None
