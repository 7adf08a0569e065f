"""`envbuilder run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[DIR] -- COMMAND...",
            help="DIR is a project or a made folder. Default: the one that you are in.",
        ),
    ],
) -> None:
    """Run a command in the activated environment. Its exit code is the command's own."""
    from envbuilder.workflow import run as workflow

    if sys.argv[2] == "--" or not ("--" in words[1:2] or Path(words[0]).is_dir()):  # Typer drops a first --
        workflow.run(None, words)
    else:
        workflow.run(Path(words[0]), words[2:] if "--" in words[1:2] else words[1:])
