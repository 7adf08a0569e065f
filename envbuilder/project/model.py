"""A user's own packages: pins on the stack become the request, and the rest become extras."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envbuilder.inside.arch import MACHINE
from envbuilder.matrix.catalog import Catalog
from envbuilder.matrix.request import FIELDS, accepts, label, split_build
from envbuilder.matrix.stack import Extras, Request
from envbuilder.matrix.versions import from_build_tag
from envbuilder.support.errors import BadInput, Refused

STACK = {
    "torch": "torch",
    "deepspeed": "deepspeed",
    "triton": "triton",
    "bitsandbytes": "bitsandbytes",
    "pytorch-triton": "triton",
}
COMPANIONS = ("torchvision", "torchaudio", "xformers")
FROM_CONDA = ("pip", "setuptools", "wheel")  # the conda layer owns these, and a wheel would overwrite them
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


@dataclass
class Project:
    specs: list[StackSpec] = field(default_factory=list)
    builds: list[StackSpec] = field(
        default_factory=list
    )  # CUDA versions that hold unless something names one
    wheels: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, for the user to see
    files_read: int = 0

    def add(self, requirement: Requirement, origin: str, *, constraint: bool = False) -> None:
        name = canonicalize_name(requirement.name)
        if name in (*STACK, *COMPANIONS, *FROM_CONDA) and requirement.marker:
            pythons = ("2.0", "99.0", *re.findall(r"\d+\.\d+", str(requirement.marker)))
            if not any(_applies(requirement.marker, python, origin) for python in pythons):
                return
        if name in STACK:
            self._add_stack_spec(name, requirement, origin)
            return
        if name in COMPANIONS:
            for local in re.findall(r"\+([\w.]+)", str(requirement.specifier)):
                self.built_for(local, origin)
            requirement.specifier = SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
        if name in FROM_CONDA:
            if requirement.specifier:
                self.conda.append(f"{name}{requirement.specifier}")
                self.constraints.append(f"{name}{requirement.specifier}")
            return
        (self.constraints if constraint else self.wheels).append(str(requirement))

    def _add_stack_spec(self, name: str, requirement: Requirement, origin: str) -> None:
        spec = str(requirement.specifier)
        if requirement.url:
            file = unquote(urlsplit(requirement.url).path.rpartition("/")[2])
            official = re.fullmatch(r"torch-([\d.]+\+cu\d+)-.*\.whl", file)
            if not official or "pytorch" not in requirement.url:
                raise Refused(
                    f"{origin} takes {name} from a URL, and the stack brings its own {name}.",
                    hint=f"Name a release instead: {name}==VERSION.",
                )
            spec = f"=={official[1]}"
        if requirement.extras:
            self.notes.append(
                f"{origin}: the extras of {name} are left out. Name the packages that you need."
            )
        if spec:
            self.specs.append(StackSpec(STACK[name], spec, origin, requirement.marker))

    def built_for(self, tag: str, origin: str) -> None:
        cuda = from_build_tag(tag)
        if cuda is None:
            raise BadInput(
                f"{origin} asks for PyTorch's {tag} build, and envbuilder makes released CUDA builds only."
            )
        self.builds.append(StackSpec("cuda", cuda, origin))

    def _binding(self, request: Request, catalog: Catalog) -> list[StackSpec]:
        """The request's own specs, and ours whose markers hold."""
        specs = [
            StackSpec(name, spec, f"--{name}")
            for name in FIELDS
            if (spec := getattr(request, name)) is not None
        ]
        asked = [pin.text for pin in (*specs, *self.specs) if pin.field == "python"]
        if request.id and catalog.is_id(request.id):
            asked.append(catalog.from_id(request.id).python)
        for pin in self.specs:
            answers = (
                {_applies(pin.marker, python, pin.origin) for python in _pythons(asked, catalog)}
                if pin.marker
                else {True}
            )
            if len(answers) > 1:
                raise BadInput(
                    f"{pin.origin} pins {pin.field} for some Pythons only.", hint="Say which with --python."
                )
            if answers == {True}:
                specs.append(pin)
        if not request.id and not any(pin.field == "cuda" or "+" in pin.text for pin in specs):
            specs += self.builds
        return specs

    def apply(self, request: Request, catalog: Catalog) -> Request:
        """The request, narrowed by these pins and with these extras added."""
        specs = self._binding(request, catalog) if self.specs or self.builds else []
        update: dict[str, object] = {}
        for name in FIELDS:
            if same := list({pin.text: pin for pin in specs if pin.field == name}.values()):
                _require_agreement(same, catalog.known)
                update[name] = ",".join(pin.text for pin in same)
        update["extras"] = Extras(
            **{kind: tuple(dict.fromkeys((*had, *getattr(self, kind)))) for kind, had in request.extras}
        )
        return request.model_copy(update=update)


def _pythons(asked: Sequence[str], catalog: Catalog) -> list[str]:
    """The Pythons that the stack may well turn out to have."""
    allowed = [v for v in catalog.known["python"] if all(accepts("python", spec, v) for spec in asked)]
    return [python for python in allowed if any(row.python == python for row in catalog.rows)] or allowed


def _applies(marker: Marker, python: str, origin: str) -> bool:
    try:
        return marker.evaluate({**_LINUX, "python_version": python, "python_full_version": f"{python}.99"})
    except (UndefinedComparison, UndefinedEnvironmentName) as error:
        raise BadInput(f"{origin} has a marker that cannot be evaluated: {error}") from None


def _require_agreement(specs: Sequence[StackSpec], known: Mapping[str, Sequence[str]]) -> None:
    name = specs[0].field
    allowed = {}
    for pin in specs:
        try:
            spec, build = split_build(pin.text) if name == "torch" else (pin.text, None)
            allowed[pin.text] = {v for v in known[name] if accepts(name, spec, v)}, build
        except BadInput as error:
            raise BadInput(f"{pin.origin}: {error.message}", hint=error.hint) from None
        if not allowed[pin.text][0]:
            versions = ", ".join(reversed(known[name]))
            raise BadInput(
                f"{pin.origin}: unknown version of {label(name)}: {pin.text}.", hint=f"Known: {versions}."
            )

    def agree(some: Sequence[StackSpec]) -> bool:
        versions, builds = zip(*(allowed[pin.text] for pin in some), strict=True)
        return bool(set.intersection(*versions)) and len(set(builds) - {None}) < 2

    if not agree(specs):
        sides = next((pair for pair in itertools.combinations(specs, 2) if not agree(pair)), specs)
        raise Refused(
            f"No {label(name)} is both " + " and ".join(f"{pin.text} ({pin.origin})" for pin in sides) + ".",
            hint="Change or leave out one of them.",
        )
