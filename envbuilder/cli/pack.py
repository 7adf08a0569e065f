"""`envbuilder pack`, and the command that a pack runs."""

from pathlib import Path
from typing import Annotated

import typer

from envbuilder.cli.certify import Junit, Require, Scripts
from envbuilder.cli.make import refuse_check_flags, show_made
from envbuilder.cli.output import Json, Verbose, print_json, print_text
from envbuilder.support.progress import Reporter, typed
from envbuilder.workflow.options import MakeOptions, StackFlags


def pack(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A project, or a folder from `make` or `lock`.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    as_json: Json = False,
) -> None:
    """Write one executable file that makes this environment with no network, root or Python."""
    from envbuilder.workflow import pack as workflow

    packed = workflow.pack(folder, out, Reporter())
    if as_json:
        about = {"bytes": packed.size, "sha256": packed.sha256, "lock_digest": packed.lock.digest}
        print_json({"file": str(out.absolute()), **about})
    else:
        print_text(f"Pack:    {typed(out.absolute())} ({packed.size / 1e9:.2f} GB)\nSHA-256: {packed.sha256}")
        print_text(f"Digest:  {packed.lock.digest}\nInstall: {typed(out.absolute())} --out DIR")


def unpack(
    file: Path,
    out: Annotated[Path, typer.Option()],
    require: Require = None,
    scripts: Scripts = None,
    build_only: Annotated[bool, typer.Option("--build-only")] = False,
    junit: Junit = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """What `FILE --out DIR` runs."""
    from envbuilder.workflow import pack as workflow

    refuse_check_flags(build_only, require, scripts, junit)
    required = require.value if require else None
    options = MakeOptions(StackFlags(), out, build_only=build_only, scripts=scripts or (), require=required)
    made = workflow.unpack(file, options, Reporter())
    show_made(
        made,
        required,
        junit,
        as_json=as_json,
        verbose=verbose,
        program=typed(made.folder.path / workflow.LAUNCHER),
    )
