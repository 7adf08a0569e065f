"""What a setup.py, or any other build backend, says that a package needs. The answer is cached."""

import email
import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from envbuilder.matrix import Hardware, Request, load_matrix
from envbuilder.matrix.request import name_of
from envbuilder.project.facts import project_facts
from envbuilder.project.model import STACK
from envbuilder.support import cache
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.files import write_text
from envbuilder.support.paths import PACKAGE

_ALWAYS_READ = ("pyproject.toml", "setup.py", "setup.cfg")
_EXTRA = re.compile(r"""(?:\s*;|\s+and)\s*extra\s*==\s*["']([^"']+)["']\s*$""")


def _hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest() if (path := folder / name).is_file() else ""
        for name in names
    }


def _ask(folder: Path, system: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    from envbuilder.sources.failures import failure
    from envbuilder.sources.mirrors import find_sources
    from envbuilder.sources.uv_tool import run_uv

    job = {"backend-path": [], "build-backend": "setuptools.build_meta:__legacy__", **system}
    requires = job.get("requires", project_facts().default_build)
    script, row = folder / "setup.py", load_matrix().select(Request(torch_source="pypi"), Hardware())
    uses_torch = script.is_file() and re.search(rb"(?m)^\s*(import|from) torch\b", script.read_bytes())
    job |= {"torch": row.torch if uses_torch else "", "cuda": row.torch_cuda}
    if not isinstance(requires, list | tuple):
        raise BadInput(f"{origin}: build-system.requires must be a list.")
    log = cache.part("logs") / "read-project.log"
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
        file, settings = Path(scratch, "job.json"), Path(scratch, "setup.cfg")
        settings.write_text(f"[egg_info]\negg_base = {scratch}\n")  # or setuptools writes into the project
        while True:
            file.write_text(json.dumps({**job, "requires": requires}, default=str))
            command = [
                "run",
                "--no-project",
                "--isolated",
                "--python",
                sys.executable,
                "--directory",
                str(folder),
            ]
            command += [f"--with={need}" for need in requires if name_of(str(need)) not in STACK]
            command += ["python", "-B", "-I", str(PACKAGE / "inside"), "project_metadata", str(file)]
            finished = run_uv(command, find_sources(), log, variables={"DIST_EXTRA_CONFIG": str(settings)})
            answer: dict[str, Any] = json.loads(file.read_text())
            if "metadata" in answer:
                return answer
            if "missing" not in answer:
                break
            requires = [*requires, *answer["missing"]]
    error = failure(f"reading {origin}", finished.output, log)
    if isinstance(error, Unavailable):
        raise error
    last = finished.output.strip().rpartition("\n")[2][:300]
    raise BadInput(
        f"The build backend cannot read {origin}: {last}",
        hint="Mend it, or list the dependencies in a file and give that with -r.",
        log=log,
    )


def built_metadata(folder: Path, system: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    """As a [project] table. The backend runs again only when a file that it read has changed."""
    folder = folder.resolve()
    kept = cache.part("sources") / f"metadata-{hashlib.sha256(bytes(folder)).hexdigest()[:24]}.json"
    answer = json.loads(kept.read_text()) if kept.is_file() else None
    if not answer or answer["read"] != _hashes(folder, answer["read"]):
        answer = _ask(folder, system, origin)
        answer["read"] = _hashes(folder, (*_ALWAYS_READ, *answer["read"]))
        write_text(kept, json.dumps(answer))
    fields = email.message_from_string(answer["metadata"])
    lists: dict[str, list[str]] = {name: [] for name in ("", *fields.get_all("Provides-Extra", ()))}
    for line in fields.get_all("Requires-Dist", ()):
        extra = _EXTRA.search(line)
        lists.setdefault(extra[1] if extra else "", []).append(_EXTRA.sub("", line))
    return {
        "name": fields.get("Name", ""),
        "requires-python": fields.get("Requires-Python", ""),
        "dependencies": lists.pop(""),
        "optional-dependencies": lists,
    }
