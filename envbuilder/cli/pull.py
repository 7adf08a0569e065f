"""`envbuilder pull`."""

from pathlib import Path
from typing import Annotated

import typer

from envbuilder.cli.certify import Required
from envbuilder.cli.output import Json, print_json, print_text
from envbuilder.cli.push import AtLeast, Repo
from envbuilder.cli.stack_flags import StackFlags, with_stack_flags
from envbuilder.support.progress import Reporter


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
    from envbuilder.publish.choice import Wanted
    from envbuilder.publish.reference import parse_repository

    where, request = parse_repository(repository), flags.request()
    if not flags.torch_source:  # which index this site can reach says nothing about an image
        request = request.model_copy(update={"torch_source": None})
    wanted = Wanted(flags.matrix(), request, host.hardware(), require.value)
    pulled = pulling.pull(where, wanted, Reporter(), key=key, sif=sif)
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
