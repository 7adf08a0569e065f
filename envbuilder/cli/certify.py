"""`envbuilder certify`."""

import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuilder.ci import announce
from envbuilder.cli.output import Json, Verbose, print_text
from envbuilder.support.errors import Refused
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter

if TYPE_CHECKING:
    from envbuilder.certificate.model import Certificate


class Required(str, Enum):
    compiled = "compiled"
    certified = "certified"


Require = Annotated[
    Required | None,
    typer.Option(
        case_sensitive=False, help="Exit 1 below this level. Default: the best that this host can give."
    ),
]
Scripts = Annotated[
    list[Path] | None,
    typer.Option(
        "--check", metavar="SCRIPT", help="Also run this script, which passes by exiting 0. Repeatable."
    ),
]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML here.")]


def certify(
    target: Annotated[
        str,
        typer.Argument(
            help="A project or folder that was made, any Python interpreter, docker://REF or a .sif."
        ),
    ],
    require: Require = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only the checks that neither compile nor train. Earns no level.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Only these checks, with commas. Earns no level."),
    ] = None,
    scripts: Scripts = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write certificate.json and logs/ here, not in TARGET.")
    ] = None,
    junit: Junit = None,
    time_limit: Annotated[
        int | None, typer.Option(metavar="SECONDS", min=1, max=10**6, help="The time limit of each check.")
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, max=256, help="Also check a job on N nodes, through Slurm's srun."),
    ] = None,
    salloc: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="For --nodes outside a job, as in --salloc=--partition=gpu. Repeatable."
        ),
    ] = None,
    hostfile: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also check a job on these nodes, through ssh: NAME slots=N."),
    ] = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run real ops and real training in an environment, and say what level it earns."""
    from envbuilder.certify import views
    from envbuilder.workflow import certify as workflow

    options = workflow.CertifyOptions(
        target, out, quick, only or (), scripts or (), time_limit, junit, nodes, salloc or (), hostfile
    )
    checked = workflow.certify(options, Reporter())
    if as_json:
        sys.stdout.write(checked.certificate.to_json())
    else:
        print_text((views.table if verbose or only else views.summary)(checked.certificate))
    Reporter().say(f"Each check's log is in {checked.logs / 'checks'}")
    try:
        conclude(checked.certificate, checked.logs, require.value if require else checked.expected, junit)
    finally:
        if checked.remedy:
            (Reporter().say if as_json else print_text)(
                f"\nTo make a working copy of it:\n  {checked.remedy}"
            )


def node() -> None:
    """One node's part in `certify --nodes` and `--hostfile`."""
    from envbuilder.certify.nodes.agent import serve

    serve()


def conclude(certificate: "Certificate", logs: Path, required: str | None, junit: Path | None) -> None:
    """Report to CI, and give the exit code."""
    from envbuilder.certify import bug_report
    from envbuilder.workflow.certify import shortfall

    announce.checks(certificate, logs, required)
    if junit:
        from envbuilder.certify import views

        write_text(junit, views.junit(certificate))
    if certificate.level == "failed" and (report := logs / bug_report.NAME).exists():
        Reporter().say(f"For a bug report, attach {report}. It holds no user name, host name or home path.")
    if lacking := shortfall(certificate, required):
        Reporter().say(f"error: {lacking}")
    if lacking or certificate.level == "failed":
        raise typer.Exit(Refused.exit_code)
