"""The wheel layer: first the stack alone, then the user's extras on top of it."""

import contextlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import (
    InvalidSdistFilename,
    canonicalize_name,
    parse_sdist_filename,
    parse_wheel_filename,
)

from envbuilder.lock import sdists
from envbuilder.lock.model import PythonPackage
from envbuilder.lock.pins import require_listed
from envbuilder.lock.pylock import package_of
from envbuilder.matrix.packages import load_layers, load_package
from envbuilder.matrix.stack import Extras, Specs
from envbuilder.matrix.versions import build_tag
from envbuilder.sources.download import download
from envbuilder.sources.failures import failure
from envbuilder.sources.uv_tool import PylockTable, Resolver
from envbuilder.support import process
from envbuilder.support.errors import EnvbuilderError, Refused
from envbuilder.support.progress import Reporter
from envbuilder.support.stack import Stack

_UNBUILDABLE = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==([^`]+)| @ (?!git\+)([^`]+))`")
_FIXED = ("torch", "triton", "deepspeed", "bitsandbytes")


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _exact(filename: str) -> str:
    parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
    return "{}=={}".format(*parse(filename))


class WheelSolve:
    def __init__(
        self,
        stack: Stack,
        specs: Specs,
        resolver: Resolver,
        reporter: Reporter,
        *,
        from_conda: Mapping[str, str],
        pins: Sequence[str],
    ) -> None:
        self.stack, self.specs, self.resolver, self.reporter = stack, specs, resolver, reporter
        self.from_conda, self.pins = from_conda, pins
        self.from_torch_index: list[str] = []
        self.requirements = [f"deepspeed=={stack.deepspeed}", *specs.wheels]
        # conda's copy of a package is the one installed, so the wheels must accept its version.
        self.constraints = [
            *specs.constraints,
            *(f"{name}=={version}" for name, version in from_conda.items()),
        ]
        self.examined: set[str] = set()
        self.needed_to_build: set[str] = set()

    def solve(self, extras: Extras) -> tuple[PythonPackage, ...]:
        self._declare("deepspeed", self.stack.deepspeed)
        if self.stack.torch_source == "pytorch":
            self._take_from_torch_index("torch", self.stack.torch)
        else:
            self.requirements.append(f"torch==={self.stack.torch}")  # no local build that a mirror also lists
        own = self._solve_stack()
        packages = self._solve_extras(own, extras) if extras.wheels or extras.constraints else own
        updated = []
        for name, package in sorted(packages.items()):
            source = "pytorch" if name in self.from_torch_index else package.source
            if extras.indexes and name not in own and source == "pypi" and self._from_index(package, extras):
                source = "url"
            group = load_layers().group(name) if name in own else "extras"
            updated.append(package.model_copy(update={"source": source, "group": group}))
        # Source packages are built in the lock's order.
        return tuple(
            sorted(updated, key=lambda package: package.is_wheel or package.name not in self.needed_to_build)
        )

    def _take_from_torch_index(self, name: str, version: str) -> None:
        self.from_torch_index.append(name)
        self.resolver.variables |= self.resolver.sources.torch_pages(
            self.stack.torch_cuda, self.from_torch_index
        )
        self.requirements.append(f"{name}=={version.partition('+')[0]}+{build_tag(self.stack.torch_cuda)}")

    def _from_index(self, package: PythonPackage, extras: Extras) -> bool:
        """Whether one of the user's indexes served it. Its files may lie on any host, so ask."""
        if urlsplit(package.url).netloc in (urlsplit(index).netloc for index in extras.indexes):
            return True
        plain = Resolver(self.resolver.python, self.resolver.glibc, self.resolver.sources, self.resolver.log)
        plain.declared[package.name, package.version] = ()
        found = plain.attempt([f"{package.name}=={package.version}"], options=["--no-deps"])
        return isinstance(found, process.Finished) or package.sha256 not in str(found)

    def _solve_stack(self) -> dict[str, PythonPackage]:
        wanted = [text for text in self.specs.preferences if _name(text) not in self.from_conda]
        if self.pins:
            pinned = {name: _exact(name) for name in self.pins if _name(_exact(name)) not in self.from_conda}
            packages = self._solve([*self.constraints, *pinned.values()])
            require_listed(pinned.keys() - {package.filename for package in packages.values()}, self.stack.id)
            return packages
        dated = ["--exclude-newer", f"{self.specs.as_of}T23:59:59Z", "--exclude-newer-package", "torch=false"]
        try:
            return self._solve(self.constraints + wanted, options=dated)
        except Refused:
            if not re.search("missing an upload date|no publish time", self.resolver.log.read_text("utf-8")):
                raise
        self.reporter.say("note: the index gives no upload dates, so its newest suitable versions are taken")
        return self._solve(self.constraints + wanted)

    def _solve_extras(self, own: Mapping[str, PythonPackage], extras: Extras) -> dict[str, PythonPackage]:
        group = load_layers().group
        fixed = {name: package for name, package in own.items() if name in _FIXED or group(name) == "nvidia"}
        for text in extras.wheels:
            if Requirement(text).url and _name(text) in fixed:
                raise Refused(f"The extra `{text}` would replace the stack's own {_name(text)}.")
        self.requirements += extras.wheels
        if extras.indexes:
            # As pip reads --extra-index-url: the best version on any of them. The stack's files stay.
            self.resolver.variables["UV_INDEX"] = " ".join(extras.indexes)
            self.resolver.variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        held = [f"{name}=={package.version}" for name, package in fixed.items()]
        constraints = [*self.constraints, *held, *extras.constraints]
        preferences = {name: package.version for name, package in own.items()}
        packages = self._solve(constraints, preferences=preferences)
        for name in list(packages):
            for need, purpose in load_package(name).requires.items():
                if need not in packages:
                    self.reporter.say(f"note: {name} needs {need} {purpose}, so that is locked too")
                    self.requirements.append(need)
                    packages = self._solve(constraints, preferences=preferences)
        companions = [name for name in packages if load_package(name).torch_index]
        if self.from_torch_index and companions:
            for name in companions:
                self._take_from_torch_index(name, packages[name].version)
            packages = self._solve(constraints, preferences=preferences)
        # A package of the stack keeps its very file, even where another index has one of that version.
        same = {
            name: old
            for name, old in own.items()
            if name in packages and packages[name].version == old.version
        }
        moved = [name for name in fixed if name not in same]
        if moved:
            raise Refused(f"The extras would replace the stack's own {', '.join(moved)}.")
        return packages | same

    def _solve(
        self,
        constraints: Sequence[str],
        *,
        preferences: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
    ) -> dict[str, PythonPackage]:
        """Solve again until every sdist's needs, to build and to run, are known and part of the answer."""
        while True:
            found = self.resolver.attempt(
                self.requirements, constraints=constraints, preferences=preferences, options=options
            )
            if isinstance(found, process.Finished):
                unbuilt = _UNBUILDABLE.search(found.output)
                if not unbuilt or unbuilt[0] in self.examined:
                    raise self._explain(found.output)
                self.examined.add(unbuilt[0])
                if unbuilt[2]:
                    self._declare(unbuilt[1], unbuilt[2])
                else:
                    self._declare_archive(unbuilt[1], unbuilt[3])
                continue
            entries = [entry for entry in found if entry["name"] not in self.from_conda]
            before = len(self.requirements)
            packages = {entry["name"]: self._examine(entry) for entry in entries}
            if len(self.requirements) == before:
                return packages

    def _declare(self, name: str, version: str) -> None:
        """Give uv the requirements that the sdist's own files list, so that it need not run setup.py."""
        self._examine(self.resolver.locate_sdist(name, version), declare=True)

    def _declare_archive(self, name: str, url: str) -> None:
        with contextlib.suppress(InvalidSdistFilename):  # then it is no sdist, and the first error stands
            version = parse_sdist_filename(unquote(urlsplit(url).path).rpartition("/")[2])[1]
            self._examine({"name": name, "version": str(version), "archive": {"url": url}}, declare=True)

    def _examine(self, entry: PylockTable, *, declare: bool = False) -> PythonPackage:
        package, url = package_of(entry, self.resolver, self.pins)
        if package.is_wheel or (package.sha256 in self.examined and not declare):
            return package
        self.examined.add(package.sha256)
        sources = self.resolver.sources
        with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
            if package.source == "git":
                top = sdists.check_out(package, Path(scratch), sources, self.resolver.log)
            else:
                archive = download(url, package.filename, package.sha256, sources)
                top = sdists.unpack(archive, Path(scratch), metadata_only=True)
            project = top / (package.subdirectory or "")
            if declare:
                self.resolver.declared[package.name, package.version] = sdists.runtime_needs(project)
            needs = sdists.build_needs(project)
        self.requirements += [need for need in needs if need not in self.requirements]
        self.needed_to_build.update(map(_name, needs))
        return package

    def _explain(self, output: str) -> EnvbuilderError:
        error = failure("solving the wheel layer", output, self.resolver.log)
        if isinstance(error, Refused) and "No solution found" in output:
            held = ", ".join(f"{name} {getattr(self.stack, name)}" for name in _FIXED)
            conda = [
                f"{name} {version}" for name, version in self.from_conda.items() if f"{name}==" in output
            ]
            error.hint = f"The row {self.stack.id} fixes {held}"
            error.hint += f", and its conda layer {', '.join(conda)}." if conda else "."
            error.hint += " Loosen the other side, or choose another row."
        return error
