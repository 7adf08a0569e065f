"""Ask uv until it gives a solution, or a reason that nothing here can mend."""

import contextlib
import json
import re
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.utils import InvalidSdistFilename, parse_sdist_filename

from envbuilder.lock import sdists
from envbuilder.lock.dates import Dates
from envbuilder.lock.model import PythonPackage
from envbuilder.lock.pylock import package_of
from envbuilder.sources.download import download
from envbuilder.sources.failures import failure
from envbuilder.sources.uv_tool import PylockTable, Resolver
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused
from envbuilder.support.files import write_text

NEWER_GLIBCS = ("2.31", "2.35", "2.39")  # those of the long-lived distributions, which wheels are built on
_UNBUILDABLE = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==([^`]+)| @ (?!git\+)([^`]+))`")
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs", ".f", ".f90")


class Unsolvable(Refused):
    """No versions meet the requirements. `output` is the solver's account."""

    def __init__(self, message: str, output: str, *, log: Path | None, absent: Sequence[str] = ()) -> None:
        super().__init__(message, log=log)
        self.output, self.absent = output, absent


class SourceFacts(NamedTuple):
    """What a source package's files say. Unpacking one is slow, so this is cached."""

    name: str
    version: str
    sha256: str
    to_run: list[str]
    to_build: list[str]
    compiled: bool
    declared: bool  # uv cannot run its setup.py, and is told `to_run`


def _cached_facts() -> dict[tuple[str, str], SourceFacts]:
    found = [
        SourceFacts(*json.loads(path.read_text())) for path in cache.part("sources").glob("needs-1/*.json")
    ]
    return {(facts.name, facts.version): facts for facts in found}


class Attempts:
    """What one try teaches, such as a source package's needs or a later date, holds for the next."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver, self.dates = resolver, Dates()
        self._facts = _cached_facts()
        self._unbuilt: set[str] = set()
        resolver.declared |= {key: facts.to_run for key, facts in self._facts.items() if facts.declared}

    def solve(
        self,
        requirements: Sequence[str],
        constraints: Sequence[str],
        preferences: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
    ) -> list[PylockTable]:
        resolver, dates, raised = self.resolver, self.dates, self.resolver.raised
        while True:
            found = resolver.attempt(
                requirements,
                constraints=constraints,
                preferences=preferences,
                options=[*options, *dates.options()],
            )
            if not isinstance(found, process.Finished):
                self.dates = dates
                return found
            output, newer = found.output, [glibc for glibc in NEWER_GLIBCS if glibc > resolver.raised]
            if (unbuilt := _UNBUILDABLE.search(output)) and unbuilt[0] not in self._unbuilt:
                self._unbuilt.add(unbuilt[0])
                self._declare_unbuilt(*unbuilt.groups())
                continue
            error = failure("solving the wheel layer", output, resolver.log)
            if not isinstance(error, Refused) or "No solution found" not in output:
                raise error
            if newer and "matching platform tag" in output:
                resolver.raised = newer[0]
            elif dates.day and (loosened := dates.loosened(output)):
                dates = loosened
            else:
                resolver.raised = raised
                absent = re.findall(r"([\w.-]+) was not found in the package registry", output)
                raise Unsolvable(error.message, output, log=resolver.log, absent=absent)

    def declare(self, name: str, version: str) -> SourceFacts:
        """Give uv the requirements that the sdist's own files list, so that it need not run setup.py."""
        if (facts := self._facts.get((name, version))) and facts.declared:
            return facts
        return self.examine(
            *package_of(self.resolver.locate_sdist(name, version), self.resolver), declare=True
        )

    def _declare_unbuilt(self, name: str, version: str | None, url: str | None) -> None:
        if version:
            self.declare(name, version)
            return
        with contextlib.suppress(InvalidSdistFilename):  # then it is no sdist, and the first error stands
            version = str(parse_sdist_filename(unquote(urlsplit(url or "").path).rpartition("/")[2])[1])
            entry = {"name": name, "version": version, "archive": {"url": url}}
            self.examine(*package_of(entry, self.resolver), declare=True)

    def examine(self, package: PythonPackage, url: str, *, declare: bool = False) -> SourceFacts:
        key = package.name, package.version
        facts = known = self._facts.get(key)
        if facts is None or facts.sha256 != package.sha256:
            facts = self._read(package, url)
        facts = facts._replace(declared=declare or key in self.resolver.declared)
        if facts.declared:
            self.resolver.declared[key] = facts.to_run
        if facts != known and package.source == "pypi":  # a fork may have the same name and version
            write_text(
                cache.part("sources") / f"needs-1/{package.name}-{package.version}.json", json.dumps(facts)
            )
        self._facts[key] = facts
        return facts

    def _read(self, package: PythonPackage, url: str) -> SourceFacts:
        sources, compiled = self.resolver.sources, False
        with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
            if package.source == "git":
                top = sdists.check_out(package, Path(scratch), sources, self.resolver.log)
            else:
                archive = download(url, package.filename, package.sha256, sources)
                top = sdists.unpack(archive, Path(scratch), metadata_only=True)
                compiled = archive.suffix == ".zip" or _has_code_to_compile(archive)
            project = top / (package.subdirectory or "")
            needs = sdists.runtime_needs(project), sdists.build_needs(project)
        return SourceFacts(package.name, package.version, package.sha256, *needs, compiled, declared=False)


def _has_code_to_compile(archive: Path) -> bool:
    with tarfile.open(archive) as tar:
        return any(member.name.lower().endswith(_COMPILED) for member in tar)
