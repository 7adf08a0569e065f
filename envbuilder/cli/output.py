"""A command's answer, on stdout."""

import json
import sys
from typing import Annotated

import typer

from envbuilder.support.progress import shown

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every check's time and figures.")]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_text(text: str) -> None:
    print(shown(text, sys.stdout))
