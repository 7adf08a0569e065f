"""Apptainer, and the note in a .sif that says which image it was made from."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from envbuilder import host
from envbuilder.image.engine import last_line
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.progress import Reporter

_NOTE_KEY = "envbuilder.config-digest"
_GENERIC_JSON = "6"
# gzip is what every kernel and squashfuse can mount. Its first level is several times quicker than the default.
_QUICK = "-comp gzip -Xcompression-level 1"


def program() -> str:
    if not (found := shutil.which("apptainer")):
        raise Unavailable(
            "Apptainer is not installed: there is no `apptainer` on PATH.",
            hint="On a cluster, try `module load apptainer`.",
        )
    return found


def _run(
    doing: str, *arguments: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> None:
    finished = process.run([program(), *arguments], env=env, cwd=cwd)
    if not finished.ok:
        raise Unavailable(f"Apptainer failed while {doing}: {last_line(finished)}")


def check_destination(path: Path) -> None:
    program()
    if os.path.lexists(path) and not (path.is_file() and origin(path)):
        raise BadInput(f"{path} exists, and `envbuilder pull` did not write it.", hint="Choose another name.")
    if not path.absolute().parent.is_dir():
        raise BadInput(f"The folder {path.parent} does not exist.")


def convert(download: Callable[[Path], None], config_digest: str, path: Path, reporter: Reporter) -> None:
    """`download` writes the image as an OCI layout. The file appears whole or not at all."""
    if path.exists() and origin(path) == config_digest:
        reporter.say(f"{path} already holds this image.")
        return
    environment = dict(os.environ)
    options = []
    if "--mksquashfs-args" in process.run([program(), "build", "--help"]).output:
        options += ["--mksquashfs-args", _QUICK]
    with (
        reporter.step(f"Convert it to {path}"),
        tempfile.TemporaryDirectory(prefix=".envbuilder-", dir=path.absolute().parent) as scratch,
    ):
        environment.setdefault("APPTAINER_TMPDIR", scratch)  # a login node's /tmp is too small
        partial, note = Path(scratch, "image.sif"), Path(scratch, "envbuilder.json")
        download(Path(scratch, "layout"))
        # By a relative name: Apptainer would take a colon in the path for the start of a tag.
        build = ["build", "--disable-cache", *options, partial.name, "oci:layout"]
        _run("converting the image", *build, env=environment, cwd=Path(scratch))
        note.write_text(json.dumps({_NOTE_KEY: config_digest}))
        _run("noting the image's digest", "sif", "add", "--datatype", _GENERIC_JSON, partial, note)
        partial.replace(path)


def origin(path: Path) -> str | None:
    """The config digest that `pull` noted. Anything added to the file since, such as an overlay, voids it."""
    listing = process.run([program(), "sif", "list", path.absolute()]).output
    rows = [row for row in re.findall(r"(?m)^(\d+) *\|.*\|(.*)$", listing) if "Signature" not in row[1]]
    if not rows or "JSON" not in rows[-1][1]:
        return None
    note = process.run([program(), "sif", "dump", rows[-1][0], path.absolute()]).output
    found = re.fullmatch(rf'{{"{_NOTE_KEY}": "(sha256:[0-9a-f]{{64}})"}}', note)
    return found[1] if found else None


def example_command(path: Path) -> str:
    return f"apptainer exec {'--nv ' if host.gpu_present() else ''}{shlex.quote(str(path))} python train.py"
