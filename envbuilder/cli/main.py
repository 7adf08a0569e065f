"""The entry point: the list of commands, and errors turned into messages and exit codes."""

import errno
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from envbuilder import __version__
from envbuilder.ci import announce
from envbuilder.cli import cache, certify, diagnose, make, matrix, pack, publish, run, stacks
from envbuilder.cli.output import print_json
from envbuilder.support.cache import denied
from envbuilder.support.errors import BadInput, EnvbuilderError, Unavailable
from envbuilder.support.progress import Reporter, printable

INTERRUPTED = 130

app = typer.Typer(
    help="Locked, compiled and checked torch + CUDA + DeepSpeed training environments.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(make.make)
app.command()(make.lock)
app.command()(make.diff)
app.command()(stacks.check)
app.command("list")(stacks.list_rows)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(certify.certify)
app.command(hidden=True)(certify.node)
app.command()(pack.pack)
app.command(hidden=True)(pack.unpack)
app.command()(publish.push)
app.command()(publish.pull)
app.command()(diagnose.diagnose)
app.add_typer(matrix.app, name="matrix")
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"envbuilder {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _from_os(error: OSError) -> EnvbuilderError:
    where = f": {error.filename}" if error.filename else ""
    message = f"{error.strerror or error}{where}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Unavailable(message, hint="Free some space (see `envbuilder cache`) and run it again.")
    if error.errno in (errno.EACCES, errno.EROFS) and error.filename:
        return denied(Path(error.filename), error.strerror or "")
    bad_path = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
    return BadInput(message) if error.errno in bad_path else Unavailable(message)


def _report(error: EnvbuilderError) -> int:
    announce.error(error)
    parts = {"error": error.message, "hint": error.hint, "log": error.log}
    shown = {label: printable(str(text)) for label, text in parts.items() if text}
    for label, text in shown.items():
        Reporter().say(f"{label}: {text}")
    if "--json" in sys.argv[1:] and sys.argv[1] != "run":
        print_json({**shown, "exit_code": error.exit_code})
    return error.exit_code


def main() -> None:
    gc.set_threshold(100_000)  # imports and manifests make many objects and almost no garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop cleans up as Ctrl-C does
    try:
        app(prog_name="envbuilder")
    except EnvbuilderError as error:
        sys.exit(_report(error))
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        sys.exit(_report(_from_os(error)))
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != INTERRUPTED:
            raise
        print("Interrupted. Run the same command again to finish.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # spares the collector a last pass over everything at exit
