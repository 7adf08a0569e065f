"""`envbuilder run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from envbuilder.support.errors import BadInput

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder made by `envbuilder make`.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command to run.")],
) -> None:
    """Run a command in the activated environment. Its exit code is the command's own."""
    from envbuilder.install.activation import activated, was_moved
    from envbuilder.support import process

    words = command[1:] if command[0] == "--" else command
    prefix = folder.absolute() / "env"
    if not words or not words[0]:
        raise BadInput("No command was given.", hint=f"For example: envbuilder run {folder} -- python")
    if not (prefix / "share/envbuilder").is_dir():
        raise BadInput(f"{folder} holds no environment.", hint=f"Make one: envbuilder make --out {folder}")
    if was_moved(prefix):
        raise BadInput(f"{folder} was moved since it was made.", hint=f"Run: envbuilder make --out {folder}")
    try:
        process.replace_with(words, activated(prefix, os.environ))
    except OSError as error:
        raise BadInput(f"Cannot run {words[0]}: {error.strerror}.") from None
