"""envbuilder matrix propose"""

import datetime
from typing import Annotated

import typer

from envbuilder.cli.output import Json, print_json
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter, printable


def propose(
    index: Annotated[
        str | None, typer.Option(metavar="URL", help="A simple index. Default: the site's PyPI mirror.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a diff that adds new releases, with their pins, to matrices/. It changes no file."""
    from envbuilder.matrix import load_matrix
    from envbuilder.sources.mirrors import find_sources
    from envbuilder.sweep import propose as proposals

    sources = find_sources()
    url = index or sources.pypi
    if not url:
        raise BadInput(
            "No package index is set.", hint="Give PyPI's simple index, or a mirror of it, with --index."
        )
    reporter = Reporter()
    with reporter.step("Reading package metadata"):
        proposal = proposals.propose(load_matrix(), url, sources, datetime.date.today().isoformat())
    if as_json:
        print_json(proposal.model_dump(mode="json"))
        return
    print(printable(proposal.diff), end="")
    for note in proposal.notes if proposal.releases else ["The matrix knows every release."]:
        reporter.say(note)
