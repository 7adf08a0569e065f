"""`envbuilder push`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from envbuilder.cli.certify import Required
from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.support.progress import Reporter

Repo = Annotated[
    str,
    typer.Argument(
        metavar="REPO", envvar="ENVBUILDER_REPOSITORY", help="Such as registry.example.com/team/training."
    ),
]
AtLeast = Annotated[Required, typer.Option(case_sensitive=False, help="Refuse an image below this level.")]


def push(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of `make --image`, or of `certify` on an image.")
    ],
    repository: Repo,
    require: AtLeast = Required.certified,
    key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", envvar="ENVBUILDER_SIGNING_KEY", help="Sign with this private cosign key."
        ),
    ] = None,
    with_base: Annotated[
        bool,
        typer.Option("--with-base", help="Also publish the CUDA base, which has no certificate of its own."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Publish the image that DIR's certificate is for, with that certificate and an SBOM."""
    from envbuilder.publish import push as publishing
    from envbuilder.publish.reference import parse_repository

    where = parse_repository(repository)
    pushed = publishing.push(folder, where, Reporter(), required=require.value, key=key, with_base=with_base)
    if as_json:
        print_json(dataclasses.asdict(pushed))
        return
    print_text(f"Image:        {pushed.image}")
    for tag in pushed.tags:
        print_text(f"Tag:          {tag}")
    if pushed.base:
        print_text(f"CUDA base:    {pushed.base}")
    print_text(f"Level:        {pushed.level}{', signed' if pushed.signed else ''}")
    print_text(f"Certificates: {pushed.certificates}")
