"""`envbuilder certify`."""

import contextlib
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from envbuilder.ci import announce
from envbuilder.cli.output import Json, print_text
from envbuilder.support.errors import BadInput, Refused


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


def certify(
    target: Annotated[
        str,
        typer.Argument(
            help="A folder made by `envbuilder make`, any Python interpreter, docker://REF or a .sif."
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
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML here.")] = None,
    time_limit: Annotated[
        int | None, typer.Option(metavar="SECONDS", min=1, max=10**6, help="The time limit of each check.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run real ops and real training in an environment, and say what level it earns."""
    from envbuilder import host
    from envbuilder.certificate.model import best_level, meets
    from envbuilder.certify import plan, store, suite, views
    from envbuilder.certify.locate import locate
    from envbuilder.support.files import write_text
    from envbuilder.support.progress import Reporter

    names = [name.strip().lower() for group in only or () for name in group.split(",")]
    partial = quick or bool(names)
    found, made = locate(target)
    best = best_level(host.hardware())
    # Refuse bad input before the last certificate is withdrawn.
    plan.choose(gpu=best == "certified", locked=bool(found.lock), only=names, scripts=scripts or ())
    if junit and junit.is_dir():
        raise BadInput(f"--junit takes a file, and {junit} is a folder.")

    reporter = Reporter()
    with contextlib.ExitStack() as held:
        if made and (not out or out.resolve() == made.resolve()):
            out = None if partial else made
            if out:
                from envbuilder.workflow.folder import Folder

                held.enter_context(Folder(made).held(reporter))
                found, _ = locate(target)  # a make that was waited for may have replaced it
        logs = store.begin(out)
        if junit and junit.is_file():
            junit.unlink()
        certificate = suite.certify(
            found,
            reporter=reporter,
            logs=logs,
            quick=quick,
            scripts=scripts or (),
            only=names,
            time_limit=time_limit,
        )
        if out:
            store.save(out, certificate)

    if as_json:
        sys.stdout.write(certificate.to_json())
    else:
        print_text(views.table(certificate))
    if junit:
        write_text(junit, views.junit(certificate))

    reporter.say(f"Each check's log is in {logs / 'checks'}")
    required = require.value if require else None if partial else best
    announce.checks(certificate, logs, required)
    if certificate.level == "failed":
        raise typer.Exit(Refused.exit_code)
    if required and not meets(certificate.level, required):
        why = "only a full run earns a level" if partial else "this host has no GPU"
        reporter.say(f"error: {required} is required, and the level is {certificate.level}: {why}.")
        raise typer.Exit(Refused.exit_code)
