"""`envbuilder diagnose`."""

import sys
from io import BufferedReader
from typing import TYPE_CHECKING, Annotated, cast

import typer

from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.support.errors import BadInput

if TYPE_CHECKING:
    from envbuilder.diagnose import Diagnosis


def _read(log: str) -> "Diagnosis":
    from envbuilder.diagnose import explain_stream

    if log == "-":
        return explain_stream(BufferedReader(cast(BufferedReader, sys.stdin.buffer)), "The standard input")
    try:
        with open(log, "rb") as stream:
            return explain_stream(stream, log)
    except OSError as error:
        raise BadInput(f"Cannot read {log}: {error.strerror}.") from None


def diagnose(
    log: Annotated[
        str, typer.Argument(metavar="LOG", help="A log, plain or gzipped, or - for standard input.")
    ],
    json: Json = False,
) -> None:
    """Say why a run failed: the blame, the first real cause, its evidence and a fix."""
    from envbuilder.diagnose.model import report

    diagnosis = _read(log)
    if json:
        print_json(diagnosis.to_json())
    else:
        print_text(report(diagnosis))
