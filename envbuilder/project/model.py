"""A user's own packages: what they say of the stack becomes the request, and the rest become extras."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuilder.inside.arch import MACHINE
from envbuilder.matrix.catalog import Catalog
from envbuilder.matrix.request import FIELDS, accepts, exact, label, split_build
from envbuilder.matrix.stack import Editable, Extras, Origin, Request
from envbuilder.matrix.versions import from_build_tag, key
from envbuilder.project.facts import project_facts
from envbuilder.support.errors import BadInput, Refused

STACK = {name: name for name in ("torch", "deepspeed", "triton", "bitsandbytes")} | {
    "pytorch-triton": "triton"
}
COMPANIONS = ("torchvision", "torchaudio", "xformers")
_OVERRIDE = "--override"
_LINUX = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": MACHINE,
    "implementation_name": "cpython",
    "platform_python_implementation": "CPython",
}


class StackSpec(NamedTuple):
    field: str
    text: str
    origin: str  # "requirements.txt:3", "--with"
    marker: Marker | None = None


class LocalFolder(NamedTuple):
    path: Path
    extras: tuple[str, ...]
    origin: str


@dataclass
class Project:
    overrides: dict[str, Requirement] = field(default_factory=dict)  # in place of all that is said of these
    without: Sequence[str] = ()
    as_of: str = ""
    specs: list[StackSpec] = field(default_factory=list)
    builds: list[StackSpec] = field(default_factory=list)  # CUDA versions, unless something names one
    wheels: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    forced: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    exported: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    editables: list[Editable] = field(default_factory=list)
    folders: list[LocalFolder] = field(default_factory=list)  # named, and yet to be read
    origins: list[Origin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, for the user to see
    left_out: dict[str, list[str]] = field(default_factory=dict)  # names, by the reason
    files_read: int = 0

    def add(self, requirement: Requirement, origin: str, *, constraint: bool = False) -> None:
        name, facts = canonicalize_name(requirement.name), project_facts()
        if name in self.without or not ever_applies(requirement.marker, origin):
            return None
        if name in self.overrides and origin != _OVERRIDE:
            if constraint or name in STACK:
                return None
            extras, requirement = requirement.extras, Requirement(str(self.overrides[name]))
            requirement.extras, origin = requirement.extras | extras, _OVERRIDE
        if name in STACK:
            return self._add_stack_package(name, requirement, origin)
        if exact(requirement) and not origin.startswith("--"):
            if facts.torch_libraries.fullmatch(name):
                return self.leave_out(name, "torch brings the versions that it was built with")
            if facts.not_from_an_index.fullmatch(name):
                return self.leave_out(name, "they belong to the machine that the list was made on")
        if name in COMPANIONS:
            for local in re.findall(r"\+([\w.]+)", str(requirement.specifier)):
                self.built_for(local, origin)
            requirement.specifier = SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
        if name == "pip":  # always conda's, and conda-forge does not have every release
            if requirement.specifier:
                pin = exact(requirement)
                self.add_conda("pip", f"<={pin}" if pin else str(requirement.specifier), origin)
            return None
        if name in ("setuptools", "wheel"):  # always there
            if not requirement.specifier:
                return None
            constraint = False
        self.origins.append(Origin(name=name, text=str(requirement), where=origin))
        return (self.constraints if constraint else self.wheels).append(str(requirement))

    def add_conda(self, name: str, version: str, origin: str, *, exported: bool = False) -> None:
        if (canonical := canonicalize_name(name)) in self.without:
            return
        if canonical in self.overrides and name != "pip":
            version, origin, exported = str(self.overrides[canonical].specifier), _OVERRIDE, False
        version = re.sub(r"==([\d.]+)\.\*", r"=\1", version)  # conda refuses pip's spelling
        self.origins.append(Origin(name=canonical, text=name + version, where=origin))
        (self.exported if exported else self.conda).append(name + version)

    def add_spec(self, name: str, text: str, origin: str, marker: Marker | None = None) -> None:
        """What a file says of one of the request's fields."""
        if text and (name not in self.overrides or origin == _OVERRIDE):
            self.specs.append(StackSpec(name, text, origin, marker))

    def force(self, requirement: Requirement, origin: str) -> None:
        """uv's override-dependencies, which also set aside what other packages say."""
        name = canonicalize_name(requirement.name)
        if name in self.overrides or name in self.without:
            return
        if name in STACK and ever_applies(requirement.marker, origin):
            self.specs = [spec for spec in self.specs if spec.field != STACK[name]]
            self.add(requirement, origin)
        self.forced.append(str(requirement))

    def add_overrides(self) -> None:
        """Call this last. An override also binds a package that only another package needs."""
        named = {origin.name for origin in self.origins}
        for name, requirement in self.overrides.items():
            if name in ("python", "cuda"):
                self.add_spec(name, str(requirement.specifier), _OVERRIDE)
            elif name not in named and (requirement.specifier or requirement.url):
                self.add(requirement, _OVERRIDE, constraint=True)

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)

    def _add_stack_package(self, name: str, requirement: Requirement, origin: str) -> None:
        text = str(requirement.specifier)
        if requirement.url:
            file = unquote(urlsplit(requirement.url).path.rpartition("/")[2])
            official = re.fullmatch(r"torch-([\d.]+\+cu\d+)-.*\.whl", file)
            if not official or "pytorch" not in requirement.url:
                raise Refused(
                    f"{origin} takes {name} from a URL, and the stack brings its own {name}.",
                    hint=f"Take a release instead: --override {name}",
                )
            text = f"=={official[1]}"
        if requirement.extras:
            self.notes.append(
                f"{origin}: the extras of {name} are left out. Name the packages that you need."
            )
        if name != "torch":
            text = re.sub(r"\+[\w.]+", "", text)
        self.add_spec(STACK[name], text, origin, requirement.marker)

    def built_for(self, tag: str, origin: str) -> None:
        if origin != _OVERRIDE and self.overrides.keys() & {"torch", "cuda"}:
            return
        cuda = from_build_tag(tag)
        if cuda is None:
            raise BadInput(
                f"{origin} asks for PyTorch's {tag} build, and envbuilder makes released CUDA builds only.",
                hint="Take a CUDA build instead: --override cuda",
            )
        self.builds.append(StackSpec("cuda", cuda, origin))

    def _binding(self, request: Request, catalog: Catalog) -> list[StackSpec]:
        """The request's own specs, and ours whose markers hold. Markers may narrow the Python."""
        flags = [
            StackSpec(name, text, f"--{name}")
            for name in FIELDS
            if (text := getattr(request, name)) is not None
        ]
        asked = [spec.text for spec in (*flags, *self.specs) if spec.field == "python"]
        if request.id and catalog.is_id(request.id):
            asked.append(catalog.from_id(request.id).python)
        known = sorted(catalog.known["python"], key=key)
        allowed = [python for python in known if all(accepts("python", text, python) for text in asked)]
        holding = {
            python: [spec for spec in self.specs if applies(spec.marker, python, spec.origin)]
            for python in allowed or known
        }
        in_rows = {row.python for row in catalog.rows}
        specs = max(holding.items(), key=lambda item: (len(item[1]), item[0] in in_rows))[1]
        if others := [python for python, held in holding.items() if held != specs]:
            origin = next(spec.origin for spec in self.specs if spec.marker)
            specs = [*specs, StackSpec("python", ",".join(f"!={python}.*" for python in others), origin)]
        specs = flags + specs
        if not request.id and not any(spec.field == "cuda" or "+" in spec.text for spec in specs):
            specs += self.builds[:1]
        return specs

    def apply(self, request: Request, catalog: Catalog) -> Request:
        """The request, narrowed by what the project says and with its extras added."""
        specs = self._binding(request, catalog) if self.specs or self.builds else []
        update: dict[str, object] = {}
        for name in FIELDS:
            if same := list({spec.text: spec for spec in specs if spec.field == name}.values()):
                _require_agreement(same, catalog.known)
                update[name] = ",".join(spec.text for spec in same)
        ours = [spec for spec in specs if spec.origin != f"--{spec.field}"]
        origins = [
            Origin(name=spec.field, text=spec.field + _shown(spec), where=spec.origin) for spec in ours
        ]
        local = {editable.name for editable in self.editables}
        wheels = {name_of(text): text for text in self.wheels if name_of(text) not in local}
        had, installed = request.extras, (one for one in self.editables if one.name not in self.without)
        extras = Extras(
            wheels=_joined(had.wheels, (text for text in self.wheels if name_of(text) in wheels)),
            constraints=_joined(had.constraints, self.constraints),
            forced=_joined(had.forced, self.forced),
            conda=_joined(had.conda, self.conda),
            exported=_joined(had.exported, (text for text in self.exported if name_of(text) not in wheels)),
            indexes=_joined(had.indexes, self.indexes),
            editables=tuple(dict.fromkeys((*had.editables, *installed))),
            as_of=self.as_of or had.as_of,
        )
        update["origins"] = (*request.origins, *origins, *self.origins)
        return request.model_copy(update={**update, "extras": extras})


def name_of(text: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", text)[0])


def _shown(spec: StackSpec) -> str:
    return f" {spec.text}" if spec.text[0].isdigit() else spec.text


def _joined(first: Iterable[str], second: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*first, *second)))


def applies(marker: Marker | None, python: str, origin: str = "A requirement") -> bool:
    """Whether it holds in an environment with this Python."""
    try:
        environment = {**_LINUX, "python_version": python, "python_full_version": f"{python}.99"}
        return not marker or marker.evaluate(environment)
    except (UndefinedComparison, UndefinedEnvironmentName) as error:
        raise BadInput(f"{origin} has a marker that cannot be evaluated: {error}") from None


def ever_applies(marker: Marker | None, origin: str) -> bool:
    named = {int(minor) for minor in re.findall(r"\b3\.(\d{1,3})", str(marker))}
    minors = {0, *named, *(minor + 1 for minor in named)}
    return any(applies(marker, f"3.{minor}", origin) for minor in minors)


def _require_agreement(specs: Sequence[StackSpec], known: Mapping[str, Sequence[str]]) -> None:
    """A version that the matrix does not know is left for it to refuse, with the nearest that works."""
    name = specs[0].field
    allowed = {}
    for spec in specs:
        try:
            text, build = split_build(spec.text) if name == "torch" else (spec.text, None)
            allowed[spec.text] = {version for version in known[name] if accepts(name, text, version)}, build
        except BadInput as error:
            hint = error.hint and f"{error.hint} Or replace it: --override {name}"
            raise BadInput(f"{spec.origin}: {error.message}", hint=hint) from None

    def agree(some: Sequence[StackSpec]) -> bool:
        versions, builds = zip(*(allowed[spec.text] for spec in some), strict=True)
        return bool(set.intersection(*versions)) and len(set(builds) - {None}) < 2

    if len(specs) > 1 and any(versions for versions, _ in allowed.values()) and not agree(specs):
        sides = next((pair for pair in itertools.combinations(specs, 2) if not agree(pair)), specs)
        both = " and ".join(f"{spec.text} ({spec.origin})" for spec in sides)
        raise Refused(
            f"No {label(name)} is both {both}.",
            hint=f"Change one of them, or set the project's aside: --override {name}",
        )
