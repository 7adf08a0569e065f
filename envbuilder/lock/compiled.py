"""Compiled extras in a solution: none for another CUDA or torch, and the makers' wheel in place of a compile."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from envbuilder.lock.attempts import SourceFacts, Unsolvable
from envbuilder.lock.makers_wheels import MakersWheels, Unfit
from envbuilder.lock.model import CondaPackage, Lock, PythonPackage
from envbuilder.matrix.packages import load_layers, load_package
from envbuilder.matrix.prebuilt import built_for_other, for_cuda, releases_with_wheels, wheel_url
from envbuilder.matrix.request import name_of
from envbuilder.matrix.versions import key
from envbuilder.support.errors import Refused, Unavailable

Packages = dict[str, PythonPackage]


def build_needs(facts: SourceFacts, conda: Sequence[CondaPackage]) -> tuple[str, ...]:
    """The names of what a build may read, besides the toolchain and torch."""
    if (known := load_package(facts.name).build.depends) is not None:
        return known
    names = set(map(name_of, facts.to_build))
    if facts.compiled:  # against the headers of whatever it runs with
        names |= {*map(name_of, facts.to_run), *load_layers().read_by_builds}
        names |= {package.name for package in conda if package.group == "extras"}
    return tuple(sorted(names))


@dataclass
class CompiledExtras:
    makers: MakersWheels
    solve: Callable[[Sequence[str]], Packages]  # again, with these constraints too
    previous: Lock | None
    kept: Mapping[str, str]  # what it has that is not to move
    notes: list[str] = field(default_factory=list)
    glibc: dict[str, str] = field(default_factory=dict)  # that each of the makers' wheels needs
    _constraints: list[str] = field(default_factory=list)

    def settle(self, packages: Packages, own: Packages) -> Packages:
        stack, wheels = self.makers.stack, {}
        packages = self._without_foreign(packages, own)
        for name, package in packages.items():
            least = load_package(name).min_gpu
            if old := [gpu for gpu in stack.gpus if float(gpu) < least]:
                raise Refused(
                    f"{name} needs a GPU of capability {least} or more, and {old[0]} is a target.",
                    hint=f"Name newer GPUs with --gpu, or pass --without {name}.",
                )
            if package.source == "pypi" and not package.is_wheel and load_package(name).prebuilt:
                wheels[name] = package
        for name in list(wheels):
            if name in packages:
                packages, wheels[name] = self._prebuilt(name, packages)
        taken = {name: wheel for name, wheel in wheels.items() if wheel.is_wheel and name in packages}
        return self._without_foreign(packages, own) | taken

    def _without_foreign(self, packages: Packages, own: Packages) -> Packages:
        """What brings a build for each CUDA chooses among them as it runs, so those may stay."""
        stack = self.makers.stack
        while found := [
            (package, other)
            for name, package in packages.items()
            if name not in own and for_cuda(stack, name) not in packages.keys() - own.keys() - {name}
            if (other := built_for_other(stack, name, package.version, package.filename))
        ]:
            package, other = found[0]
            avoid = f"{package.name}!={package.version}" if "+" in package.version else f"{package.name}<0"
            try:
                if avoid in self._constraints:  # it is forced
                    raise Unsolvable("", "", log=None)
                packages = self.solve([*self._constraints, avoid])
            except Unsolvable:
                twin = for_cuda(stack, package.name)
                raise Refused(
                    f"{package.name} {package.version} was built for {other}, and this stack has "
                    f"torch {stack.torch} for CUDA {stack.torch_cuda}.",
                    hint=f"Take {twin if twin != package.name else 'its build for this stack, or its source'}, "
                    "or choose the stack that it needs with --torch or --cuda.",
                ) from None
            self._constraints.append(avoid)
            self.notes.append(f"{package.name} is for {other}, so releases that do without it are taken")
        return packages

    def _earlier(self, name: str) -> PythonPackage | None:
        """The previous lock's file, if that was chosen for the same stack."""
        fields = {"torch", "torch_cuda", "python", "gpus"}
        previous = self.previous if name in self.kept else None
        if previous and previous.stack.model_dump(include=fields) == self.makers.stack.model_dump(
            include=fields
        ):
            return next(package for package in previous.python if package.name == name)
        return None

    def _with(self, name: str, version: str, packages: Packages) -> Packages | None:
        if packages[name].version == version:
            return packages
        with contextlib.suppress(Unsolvable):
            found = self.solve([*self._constraints, f"{name}=={version}"])
            return found if name in found and found[name].version == version else None
        return None

    def _prebuilt(self, name: str, packages: Packages) -> tuple[Packages, PythonPackage]:
        """A wheel of the release that was solved, or else of the newest older one that the requirements allow."""
        stack, source = self.makers.stack, packages[name]
        if self.previous and (earlier := self._earlier(name)):
            version = Version(earlier.version).public
            if earlier.sha256 == source.sha256:
                return packages, source
            if earlier.is_wheel and (found := self._with(name, version, packages)):
                self._constraints.append(f"{name}=={version}")
                self.glibc[name] = self.previous.glibc or "2.0"
                return found, earlier
        older = [
            one
            for one in releases_with_wheels(stack.torch, stack.torch_cuda, name)
            if Version(one) < Version(source.version)
        ]
        why = f"its makers have no wheel for torch {stack.torch}, CUDA {stack.torch_cuda} and Python {stack.python}"
        for version in (source.version, *older):
            url = wheel_url(stack, name, version) or ""
            try:
                if not (self.makers.exists(url) and (found := self._with(name, version, packages))):
                    continue
                wheel, self.glibc[name] = self.makers.fetch(name, url)
            except Unfit as unfit:
                self.notes.append(f"the makers' wheel of {name} {version} {unfit}")
                why = "none of its makers' wheels fits"
                continue
            except Unavailable as error:
                why = f"{error.message.rstrip('.')}. ENVBUILDER_GITHUB_MIRROR can name a mirror of its makers' wheels"
                break
            self._constraints.append(f"{name}=={version}")
            instead = f", as {source.version} has none that fits" if version != source.version else ""
            self.notes.append(f"{name} {version} is its makers' prebuilt wheel{instead}")
            return found, wheel
        self.notes.append(f"{name} {source.version} will be compiled: {why}")
        return packages, source

    def glibc_floor(self, floor: str, needing: list[str], usual: str) -> tuple[str, list[str]]:
        """A floor from wheels' names, raised to what the makers' wheels need, whose names do not say."""
        newest = max(self.glibc.values(), key=key, default=usual)
        if key(newest) <= key(floor or usual):
            return floor, needing
        return newest, [name for name, glibc in self.glibc.items() if glibc == newest]
