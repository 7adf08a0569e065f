"""`envbuilder make`, `lock` and `diff`."""

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envbuilder.cli.certify import Junit, Require, Scripts, conclude
from envbuilder.cli.output import Json, Verbose, print_json, print_text
from envbuilder.cli.stack_flags import with_project_flags
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter, typed
from envbuilder.workflow.options import MakeOptions, StackFlags

if TYPE_CHECKING:
    from envbuilder.workflow.make import Made

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder to write. Default: PROJECT, or else the stack's id."),
]
Ops = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LIST",
        help="More DeepSpeed ops to build, or `all`. With `stock`, DeepSpeed's own build is used.",
    ),
]
Native = Annotated[
    bool,
    typer.Option("--native", help="Compile CPU ops for the CPU that installs them, not for any modern one."),
]
Update = Annotated[bool, typer.Option("--update", help="Solve again, moving every package that can move.")]
Upgrade = Annotated[
    list[str] | None,
    typer.Option(
        "--upgrade-package", metavar="NAME", help="Move this package, and only what it needs moved."
    ),
]
Locked = Annotated[bool, typer.Option("--locked", help="Fail if the lock would have to change. For CI.")]
NoPins = Annotated[
    bool, typer.Option("--no-pins", help="Solve as of the matrix's date, not to the files that were checked.")
]


def _print_lock(made: "Made") -> None:
    lock = made.lock
    print_json(
        {
            "folder": str(made.folder.root),
            "lock": str(made.folder.lock_file),
            "lock_digest": lock.digest,
            "stack": lock.stack.model_dump(),
            "ops": lock.ops.model_dump(),
            **({"image": made.image} if made.image else {}),
        }
    )


@with_project_flags
def lock(
    flags: StackFlags,
    out: Out = None,
    ops: Ops = None,
    native: Native = False,
    update: Update = False,
    upgrade: Upgrade = None,
    locked: Locked = False,
    no_pins: NoPins = False,
    as_json: Json = False,
) -> None:
    """Select a stack, lock it and render its Dockerfile. Installs nothing, and works on any system."""
    from envbuilder.workflow import make as workflow

    options = MakeOptions(flags, out, ops or (), native, update, not no_pins, upgrade or (), locked)
    made = workflow.lock(options.configured(), Reporter())
    if as_json:
        _print_lock(made)
        return
    kept = " (as it was; --update solves again)" if made.unchanged else ""
    print_text(f"Lock:    {typed(made.folder.lock_file)}{kept}\nDigest:  {made.lock.digest}")
    print_text(f"Install: {made.folder.make_command}")


def _print_result(made: "Made", verbose: bool, program: str) -> None:
    from envbuilder.certify import views

    folder = made.folder
    if not made.certificate:
        image = f"docker://{made.image} --out " if made.image else ""
        print_text(f"Built, and not checked. To check it: {program} certify {image}{typed(folder.root)}")
        return
    if made.unchanged:
        print_text(f"Nothing has changed since the checks of {made.certificate.date}.")
    print_text(
        (views.verdict if made.unchanged else views.table if verbose else views.summary)(made.certificate)
    )
    if made.certificate.level == "failed":
        if made.image or made.kept_previous:
            return
        print_text(
            "\nThe environment is marked `failed`. You can use it, but do not trust what failed above."
        )
    print_text(f"\nCertificate: {typed(folder.certificate_file)}")
    if made.image:
        from envbuilder.image.engine import example_command
        from envbuilder.install.editables import import_roots

        print_text(
            f"Image:       {made.image}\nRun:         {example_command(made.image, import_roots(made.lock))}"
        )
        print_text(f"Publish:     envbuilder push {typed(folder.root)} REPO")
    else:
        print_text(f"Python:      {typed(folder.env / 'bin/python')}")
        print_text(f"Activate:    . {typed(folder.path / 'activate')}")
        inside = folder.is_project and Path.cwd().is_relative_to(folder.root)
        print_text(
            f"Or run:      {program} run {'' if inside else f'{typed(folder.root)} '}-- python train.py"
        )


@with_project_flags
def make(
    flags: StackFlags,
    out: Out = None,
    lock_file: Annotated[
        Path | None,
        typer.Option("--lock", metavar="FILE", help="Install exactly this lock, with no solving."),
    ] = None,
    ops: Ops = None,
    native: Native = False,
    update: Update = False,
    upgrade: Upgrade = None,
    locked: Locked = False,
    no_pins: NoPins = False,
    image: Annotated[
        bool, typer.Option("--image", help="Build a container image, and check inside it.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="REF", help="The OS image under it. Default: DIR's last one, or Debian."),
    ] = None,
    require: Require = None,
    scripts: Scripts = None,
    build_only: Annotated[
        bool, typer.Option("--build-only", help="Stop before the checks, to `certify` on another node.")
    ] = False,
    junit: Junit = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Lock a project or a stack, install it, compile its ops and check it."""
    refuse_check_flags(build_only, require, scripts, junit)
    options = MakeOptions(
        *(flags, out, ops or (), native, update, not no_pins, upgrade or (), locked),
        *(lock_file, image, base, build_only, scripts or (), require.value if require else None),
    ).configured()
    if image:
        from envbuilder.workflow.image import make_image as build
    else:
        from envbuilder.workflow.make import make as build
    show_made(build(options, Reporter()), options.require, junit, as_json=as_json, verbose=verbose)


def refuse_check_flags(build_only: bool, *flags: object) -> None:
    if build_only and any(flags):
        raise BadInput("--build-only runs no checks, so --require, --check and --junit do not apply.")


def show_made(
    made: "Made",
    required: str | None,
    junit: Path | None,
    *,
    as_json: bool,
    verbose: bool = False,
    program: str = "envbuilder",
) -> None:
    certificate, logs, reporter = made.certificate, made.folder.run_logs, Reporter()
    if not as_json:
        _print_result(made, verbose, program)
    elif certificate:
        sys.stdout.write(certificate.to_json())
    else:
        _print_lock(made)
    if certificate and certificate.level == "failed":
        reporter.say(f"error: the checks failed. Each one's log is in {logs / 'checks'}")
    if made.kept_previous:
        reporter.say("The previous environment and its lock stay as they were.")
    if certificate:
        conclude(certificate, logs, required, junit)


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A lock, or a folder that has one.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Another.")],
    as_json: Json = False,
) -> None:
    """Say which packages were added, removed and moved between two locks."""
    from envbuilder.lock.diff import difference
    from envbuilder.lock.file import LOCK_NAME, read_lock

    found = difference(*(read_lock(path / LOCK_NAME if path.is_dir() else path) for path in (old, new)))
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        print_text(textwrap.dedent(str(found)) or "The locks give the same environment.")
