"""An existing venv's or conda environment's packages, as a request that may move each of them."""

import ast
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from envbuilder.inside import packages
from envbuilder.matrix import Matrix, Request
from envbuilder.matrix.versions import from_build_tag
from envbuilder.project import environment_yml, requirements_txt
from envbuilder.project.model import Project
from envbuilder.support import process
from envbuilder.support.errors import BadInput
from envbuilder.support.stack import Hardware

_CHOSEN = ("torch", "python", "cuda", "deepspeed", "bitsandbytes")  # in the order in which they matter
# The stack and its toolchain bring their own, and the rest belong to the tools that made the environment.
_NOT_ASKED_FOR = re.compile(
    r"torch|(pytorch-)?triton|deepspeed|bitsandbytes|nvidia-(?!ml-py|dali|modelopt).*|cuda-(bindings|toolkit|pathfinder)"
    r"|pip|setuptools|wheel|distribute|pkg-resources|torch-envbuilder|(conda|anaconda|mamba|libmamba|mkl).*"
)


@dataclass(frozen=True)
class Interpreter:
    versions: Mapping[str, str]  # of every package, and of python
    lines: tuple[str, ...]  # of a requirements.txt: the packages that no other needs, with no versions
    conda: tuple[str, ...]  # the names that conda was asked for

    def add_to(self, project: Project) -> None:
        for line in self.lines:
            requirements_txt.read_line(project, line, "--from", Path())
        for name in self.conda:
            environment_yml.add_dependency(project, name, "--from", export=True)

    def nearest(self, request: Request, matrix: Matrix, host: Hardware) -> Request:
        """Wherever the request leaves a version of the stack open, the nearest to this one's that can work."""
        had = {
            **self.versions,
            "cuda": from_build_tag(self.versions.get("torch", "").partition("+")[2]) or "",
        }
        for name in () if request.id else _CHOSEN:
            if getattr(request, name) is None and had.get(name):
                tries = (
                    request.model_copy(update={name: version})
                    for version in _by_distance(had[name], matrix.catalog.known[name])
                )
                request = next((one for one in tries if matrix.check(one, host).ok), request)
        return request


def _by_distance(version: str, known: Any) -> list[str]:
    """The same series first, then outwards, the newer side first."""
    try:
        own = Version(Version(version).base_version)
    except InvalidVersion:
        return []
    ranked = sorted({own, *map(Version, known)})

    def distance(text: str) -> tuple[bool, int, bool]:
        other = Version(text)
        return other.release[:2] != own.release[:2], abs(ranked.index(other) - ranked.index(own)), other < own

    return sorted(known, key=distance)


def _needs(package: Mapping[str, Any], python: str) -> Iterator[str]:
    for text in package["requires"]:
        try:
            need = Requirement(text)
        except InvalidRequirement:
            continue
        if not need.marker or need.marker.evaluate({"extra": "", "python_version": python}):
            yield canonicalize_name(need.name)


def requirement_line(name: str, origin: Mapping[str, Any]) -> str:
    """By name, unless it came from a repository, an address, or a file or folder that is still there."""
    url = origin.get("url", "")
    if not url or (url.startswith("file:") and not os.path.exists(unquote(urlsplit(url).path))):
        return name
    if "dir_info" in origin:
        return f"{name} @ {url}"
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {url}" + (
        f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
    )


def _conda_history(prefix: Path) -> list[str]:
    history, names = prefix / "conda-meta/history", {}
    text = history.read_text("utf-8", "replace") if history.is_file() else ""
    for action, specs in re.findall(r"(?m)^# (update|install|create|remove) specs: (\[.*\])$", text):
        for spec in ast.literal_eval(specs):
            names[re.split(r"[^\w.-]", spec.rpartition("::")[2])[0]] = action != "remove"
    return [name for name, kept in names.items() if kept and not _NOT_ASKED_FOR.fullmatch(name)]


def read_interpreter(given: Path) -> Interpreter:
    program = shutil.which(given / "bin/python" if given.is_dir() else given) or shutil.which(
        given.absolute()
    )
    hint = "Give the python of a venv or conda environment, 3.8 or later."
    if not program:
        raise BadInput(f"--from: {given} is not a Python interpreter.", hint=hint)
    command = [os.path.abspath(program), "-E", "-B", "-c", Path(packages.__file__).read_text("utf-8")]
    finished = process.run(command, cwd=Path("/"), capture=True, timeout=120)
    try:
        found = json.loads(finished.stdout.splitlines()[-1])
        installed = {str(canonicalize_name(one["name"])): one for one in reversed(found["packages"])}
    except (IndexError, ValueError, KeyError, TypeError):
        said = "".join(f": {line}" for line in finished.output.strip().splitlines()[-1:])
        raise BadInput(f"--from: {given} cannot list its packages{said}", hint=hint) from None
    needs = {name: set(_needs(one, found["python"])) for name, one in installed.items()}
    needed = {need for name in needs for need in needs[name] if name not in needs.get(need, ())}
    conda = _conda_history(Path(found["prefix"]))
    lines = [
        line
        for name, one in sorted(installed.items())
        if not _NOT_ASKED_FOR.fullmatch(name) and not (conda and one["installer"] == "conda")
        if (line := requirement_line(name, one["origin"])) != name or name not in needed
    ]
    versions = {str(name): one["version"] for name, one in installed.items()}
    return Interpreter({**versions, "python": found["python"]}, tuple(lines), tuple(conda))
