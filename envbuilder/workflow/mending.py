"""Try other versions of a new lock's unpinned packages, when a library's check or a user's script fails."""

import functools
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from envbuilder.certificate.model import Check
from envbuilder.certify import suite, targets
from envbuilder.certify.checks import package_checks
from envbuilder.diagnose.suspects import suspects
from envbuilder.install.environment import install
from envbuilder.lock.file import format_lock
from envbuilder.lock.model import Lock, Mend
from envbuilder.lock.resolve import resolve
from envbuilder.lock.solve import Hints, Solver
from envbuilder.lock.wheels import use_extras
from envbuilder.matrix import Request
from envbuilder.matrix.libraries import library_names
from envbuilder.matrix.packages import load_package
from envbuilder.matrix.request import exact
from envbuilder.support import process
from envbuilder.support.errors import Refused
from envbuilder.support.progress import QuietReporter, Reporter, listed
from envbuilder.workflow.version_search import Fault, Versions, VersionSearch

TRIES = 12
_SCRIPT = "script:"


def _versions(lock: Lock) -> dict[str, Version]:
    return {package.name: Version(package.version) for package in lock.python}


def _asked(lock: Lock) -> list[Requirement]:
    return list(map(Requirement, (*lock.extras.wheels, *lock.extras.constraints, *lock.extras.forced)))


def _pinned(lock: Lock) -> set[str]:
    return {canonicalize_name(one.name) for one in _asked(lock) if one.url or exact(one)}


def _movable(lock: Lock) -> set[str]:
    """Wheels that are not tied to the stack's own torch and CUDA."""
    wheels = (one for one in lock.python if one.is_wheel and one.group in ("stack", "extras"))
    return {one.name for one in wheels if one.source != "pytorch" and not load_package(one.name).fixed}


def _not_wheels(lock: Lock) -> set[str]:
    return {one.sha256 for one in lock.packages if not one.filename.endswith(".whl")}


def _owners(prefix: Path) -> dict[str, str]:
    """The package of each top-level module, and of its own name."""
    found: dict[str, str] = {}
    for one in metadata.distributions(path=[str(path) for path in prefix.glob("lib/python*/site-packages")]):
        name = canonicalize_name(one.metadata["Name"])
        tops = re.findall(r"(?m)^(\w+)[/.][^,]*(?:py|so),", one.read_text("RECORD") or "")
        found |= dict.fromkeys(map(str.lower, (name.replace("-", "_"), *tops)), str(name))
    return found


def library_checks() -> list[str]:
    return ["imports", *(spec.name for spec in package_checks())]


def is_about_extras(failed: Sequence[Check]) -> bool:
    """If one of the stack's own checks failed too, no other version of an extra will help."""
    return all(check.name.startswith(_SCRIPT) or check.name in library_checks() for check in failed)


class Mender:
    """Works on a prefix that holds `lock` and that nobody uses yet."""

    def __init__(
        self,
        solver: Solver,
        lock: Lock,
        *,
        prefix: Path,
        work: Path,
        logs: Path,
        reporter: Reporter,
        scripts: Sequence[Path] = (),
        kept: Collection[str] = (),  # packages that stay as they are, besides the user's pins
        tries: int = TRIES,
        text: Callable[[Lock], str] = format_lock,
    ) -> None:
        self.solver, self.first, self.installed = solver, lock, lock
        self.prefix, self.work, self.logs, self.reporter = prefix, work, logs, reporter
        self.scripts, self.kept, self.owners, self.text = scripts, set(kept), _owners(prefix), text
        self.unpinned = _movable(lock) - _pinned(lock) - self.kept
        self.search = VersionSearch(
            lock, _versions, functools.cache(self._before), self._solve, self._try, tries
        )
        self.names: list[str] = []  # the checks that each try must pass, besides the scripts
        self.quickest = ""  # runs beside scripts that would be alone: to name no check is to ask for all
        self.blamed: dict[str, str] = {}  # the first check that pointed at each package
        self.history: list[tuple[Lock, Sequence[Check]]] = []  # each lock that was tried, and its failures

    def mend(self, checks: Sequence[Check]) -> Lock | None:
        """A lock that passes, or None. Either way the prefix holds the lock that the caller goes on with."""
        failed = [check for check in checks if check.status != "passed"]
        if not is_about_extras(failed):
            return None
        self.names = [check.name for check in checks if check.name in library_checks()]
        own = [check for check in checks if not check.name.startswith(_SCRIPT)]
        self.quickest = min(own, key=lambda check: (check in failed, check.seconds)).name
        self.history.append((self.first, failed))
        faults, found = self._faults(failed, self.logs), None
        held = [name for name in self.blamed if name not in self.unpinned]
        if faults and all(fault.suspects for fault in faults):
            for check in failed:
                self.reporter.say(f"failed {check.name}: {textwrap.shorten(check.message, 200)}")
            self.reporter.say(f"Trying other versions of unpinned packages, {self.search.limit} at most.")
            found = self.search.run(faults)
        if found:
            found = found.model_copy(update={"mended": tuple(self._mends(found))})
            self.reporter.say(listed("Mended: ", self._moves(found)))
        elif reason := self._why_not(held):
            self.reporter.say(reason)
        self._install(found or self.first)
        return found

    def _mends(self, found: Lock) -> list[Mend]:
        before = _versions(self.first)
        return [
            Mend(name=name, was=str(before[name]), now=str(version), check=self.blamed.get(name))
            for name, version in _versions(found).items()
            if before.get(name, version) != version
        ]

    def _moves(self, found: Lock) -> list[str]:
        moves = [f"{mend.name} {mend.was} -> {mend.now}" for mend in self._mends(found)]
        return moves or ["the first versions"]

    def _why_not(self, held: Collection[str]) -> str:
        tried = self.search.tries
        lines = [f"No other versions passed ({tried} tried), so the first ones stay."] if tried else []
        versions = _versions(self.first)
        pins = [f"{name}=={versions[name]}" for name in held if name in _pinned(self.first)]
        others = [f"{name} {versions[name]}" for name in held if load_package(name).fixed]
        if pins:
            beside = f" with the stack's {', '.join(others)}" if others and len(pins) == 1 else ""
            lines.append(f"The failure points at the pins {', '.join(pins)}{beside}.")
            lines.append(f"To let one move: --override {pins[0].partition('=')[0]}")
        if kept := [name for name in held if name in self.kept - _pinned(self.first)]:
            lines.append(
                f"To move what the old lock has: {' '.join(f'--upgrade-package {one}' for one in kept)}"
            )
        return "\n".join(lines)

    def _faults(self, failed: Sequence[Check], logs: Path) -> list[Fault]:
        own = {spec.name: spec.package for spec in package_checks()}
        direct = [canonicalize_name(Requirement(text).name) for text in self.first.extras.wheels]
        faults = []
        for check in failed:
            found = suspects(suite.log_file(logs, check.name).read_text("utf-8"), self.owners)
            if not found:
                faults.append(Fault(check.name, ()))
                continue
            names = [*found.raising, *found.named]
            if package := own.get(check.name):
                names += [package, *library_names()]  # the cause may be in no frame
            elif check.name.startswith(_SCRIPT):
                names += self._imported(check.name) or direct
            names = [name for name in dict.fromkeys(names) if name in _versions(self.first)]
            self.blamed |= {name: self.blamed.get(name, check.name) for name in names}
            free = tuple(name for name in names if name in self.unpinned)
            guesses = tuple(name for name in free if name not in (*found.raising, *found.named))
            faults.append(Fault(check.name, free, found.raising, guesses))
        return faults

    def _imported(self, check: str) -> list[str]:
        """The unpinned packages that a script imports."""
        text = "\n".join(
            one.read_text(errors="replace") for one in self.scripts if one.resolve().name in check
        )
        words = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\s*(?:import .*|from \w+)", text)).lower())
        return [self.owners[word] for word in words if self.owners.get(word) in self.unpinned]

    def _before(self, name: str, version: Version | None) -> Version | None:
        """Asked of uv, which knows the mirrors and which wheels fit. It keeps to the user's range."""
        resolver = self.solver.resolver(self.first.stack)
        use_extras(resolver, self.first.extras)
        ranges = [
            str(one.specifier)
            for one in _asked(self.first)
            if canonicalize_name(one.name) == name and not one.marker
        ]
        wanted = name + ",".join(filter(None, [*ranges, f"<{version.public}" if version else ""]))
        found = resolver.look_up([wanted], "--only-binary", name)
        return None if isinstance(found, process.Finished) else Version(found[0]["version"])

    def _solve(self, wanted: Versions) -> Lock | None:
        first, start = self.first, _versions(self.first)
        bounds = [
            f"{name}<={to}" + (f",>{start[name]}" if to > start[name] else "") for name, to in wanted.items()
        ]
        bounds += [f"{name}=={start[name]}" for name in self.kept if name in start]
        request = Request(id=first.stack.id, gpus=first.stack.gpus, extras=first.extras)
        try:
            found = resolve(
                self.solver, request, QuietReporter(), Hints(first, wanted, constraints=bounds), explain=False
            )
        except Refused:
            return None
        # A try only swaps wheels: anything else could take an hour.
        if _not_wheels(found) != _not_wheels(first):
            return None
        return first.model_copy(update={key: getattr(found, key) for key in ("python", "stack", "glibc")})

    def _install(self, lock: Lock) -> None:
        if lock != self.installed:
            logs = self.logs / "mend-install"
            install(lock, self.text(lock), self.prefix, self.work, logs, QuietReporter(), self.installed)
            self.installed, self.owners = lock, self.owners | _owners(self.prefix)

    def _try(self, lock: Lock) -> list[Fault]:
        """What failed last runs first, and the rest only if that passes."""
        number = self.search.tries
        logs, moves = self.logs / f"try-{number}", ", ".join(self._moves(lock))
        with self.reporter.step(f"Try {number} of {self.search.limit}: {moves}") as step:
            self._install(lock)
            run = functools.partial(
                suite.certify, targets.environment(self.prefix, lock), reporter=QuietReporter(), logs=logs
            )
            likely = {check.name for check in next(last for _, last in reversed(self.history) if last)}
            scripts_likely = any(name.startswith(_SCRIPT) for name in likely)
            failed: list[Check] = []
            for wave in (True, False):
                only = [name for name in self.names if (name in likely) == wave]
                ran = run(
                    only=only or [self.quickest], scripts=self.scripts if scripts_likely == wave else ()
                )
                if failed := [check for check in ran.checks if check.status != "passed"]:
                    break
            self.history.append((lock, failed))
            step.detail = ", ".join(check.name for check in failed) + " failed" if failed else "passed"
            step.failed = bool(failed)
        return self._faults(failed, logs)
