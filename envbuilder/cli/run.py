"""`envbuilder run`."""

from pathlib import Path
from typing import Annotated

import typer

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder made by `envbuilder make`.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command to run.")],
) -> None:
    """Run a command in the activated environment. Its exit code is the command's own."""
    from envbuilder.workflow import run as workflow

    workflow.run(folder, command[1:] if command[0] == "--" else command)
