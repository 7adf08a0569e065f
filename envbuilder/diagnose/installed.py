"""What is installed where a log was written: from that environment if it is on this machine, or else from the log.

Only files are read. Nothing of the environment's is imported or run.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from envbuilder.diagnose import versions
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.modules import distribution
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text

_SITE = re.compile(r"(?<![^\s\"(])(/[^\s\"()]{1,300}?/(?:site|dist)-packages)/")
_MOST_FRAMES = 50
_LEVELS_UP = 4  # from the program to its project's top folder


@dataclass(frozen=True)
class Wish:
    by: str  # a package, or the path of the project's requirements
    requirement: Requirement


@dataclass(frozen=True)
class Installed:
    versions: Mapping[str, Version]  # by package
    wishes: Sequence[Wish] = ()
    read_here: bool = False  # then a package that is not listed is not installed


def _is_here(frame: Frame) -> bool:
    """Whether this machine's file has the line that the traceback quotes."""
    with suppress(OSError, BadInput, ValueError, IndexError):
        path = Path(frame.path)
        return (
            path.is_file() and read_text(path).split("\n")[int(frame.line or "") - 1].strip() == frame.source
        )
    return False


def imported(frame: Frame) -> list[str]:
    """The dotted names that a frame's file takes from others under no `if` or `try`, if the file is here."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        if frame.source and frame.path[:1] == "/" and _is_here(frame):
            nodes = ast.parse(read_text(Path(frame.path))).body
            froms = [node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
            return [
                name
                for one in froms
                for alias in one.names
                for name in (f"{one.module}", f"{one.module}.{alias.name}")
            ]
    return []


def _sites(entry: LogEntry) -> list[str]:
    """The folders of packages that the run used, unless it ran elsewhere or they have changed since."""
    quoted = [f for f in entry.frames[-_MOST_FRAMES:] if f.source and re.fullmatch(r"/.*\.py", f.path)]
    witnesses = [frame for frame in quoted if frame.package not in (None, "python")] or quoted
    if not witnesses or not all(map(_is_here, witnesses)):
        return []
    found = _SITE.findall(" ".join([*(frame.path for frame in quoted), entry.text[:2000]]))
    return sorted(dict.fromkeys(found), key=lambda site: "/.local/" not in site)  # as Python searches them


def _wishes(by: str, lines: Iterable[str], python: str) -> Iterator[Wish]:
    facts = {"extra": ""} | (
        {"python_version": python, "python_full_version": f"{python}.0"} if python else {}
    )
    for line in lines:
        with suppress(ValueError):
            wanted = Requirement(line)
            wanted.name = canonicalize_name(wanted.name)
            if wanted.specifier and (not wanted.marker or wanted.marker.evaluate(facts)):
                yield Wish(by, wanted)


def of_the_project(entry: LogEntry, python: str) -> list[Wish]:
    """From the requirements.txt nearest to the program. A project that is a package says it in its metadata."""
    from envbuilder.project import requirements_txt
    from envbuilder.project.model import Project

    own = next((f for f in entry.frames if f.package is None and f.path[:1] == "/" and _is_here(f)), None)
    for folder in Path(own.path).parents[:_LEVELS_UP] if own else ():
        with suppress(OSError, BadInput):
            if (path := folder / "requirements.txt").is_file():
                requirements_txt.read_file(project := Project(), path)
                stack = (spec.field + spec.text for spec in project.specs)
                return list(_wishes(str(path), [*project.wheels, *project.constraints, *stack], python))
            if (folder / ".git").exists():
                break
    return []


def read(entry: LogEntry, log: str, python: str, libraries: Iterable[str]) -> Installed:
    """`libraries` are those to look for in the log's own lists."""
    found: dict[str, Version] = {}
    wishes: list[Wish] = []
    for one in distributions(path=_sites(entry)):
        with suppress(OSError, ValueError, KeyError):  # what a broken install has left
            metadata = one.metadata.json
            if (name := canonicalize_name(str(metadata["name"]))) not in found:
                found[name] = Version(Version(str(metadata["version"])).base_version)
                wishes += _wishes(name, one.requires or (), python)
    if found:
        return Installed(found, [*wishes, *of_the_project(entry, python)], read_here=True)
    listed = ((distribution(library), versions.installed(log, library)) for library in libraries)
    return Installed({name: Version(version) for name, version in listed if name and version})
