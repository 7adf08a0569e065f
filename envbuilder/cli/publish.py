"""`envbuilder push` and `envbuilder pull`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from envbuilder.cli.certify import Required
from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.cli.stack_flags import with_stack_flags
from envbuilder.support.progress import Reporter
from envbuilder.workflow.options import StackFlags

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


@with_stack_flags
def pull(
    flags: StackFlags,
    repository: Repo,
    require: AtLeast = Required.certified,
    key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="ENVBUILDER_PUBLIC_KEY",
            help="Insist on a signature of this public cosign key.",
        ),
    ] = None,
    sif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write this Apptainer image, with no need for Docker.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Pick the best image for the request and this host, check its certificate, and pull it by digest."""
    from envbuilder import host
    from envbuilder.certify import views
    from envbuilder.publish import pull as pulling
    from envbuilder.publish.reference import parse_repository
    from envbuilder.publish.selection import Criteria

    criteria = Criteria(flags.matrix(), flags.explicit_request(), host.hardware(), require.value)
    pulled = pulling.pull(parse_repository(repository), criteria, Reporter(), key=key, sif=sif)
    certificate = pulled.certificate
    if as_json:
        print_json(
            {
                "image": pulled.image,
                "level": certificate.level,
                **certificate.model_dump(
                    mode="json", include={"stack", "lock_digest", "tested_gpus", "date"}
                ),
                "signed": pulled.signed,
                "sif": sif and str(sif),
                "command": pulled.command,
            }
        )
        return
    print_text(f"Image: {pulled.image}\nStack: {certificate.stack and certificate.stack.id}")
    print_text(views.verdict(certificate) + (", signed" if pulled.signed else ""))
    print_text(f"Run:   {pulled.command}")
