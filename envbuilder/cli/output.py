"""A command's answer, on stdout."""

import json
from typing import Annotated

import typer

from envbuilder.support.progress import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_text(text: str) -> None:
    print(printable(text))
