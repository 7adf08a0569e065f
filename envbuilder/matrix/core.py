"""The matrix: its rows, and the answers it gives to requests."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from envbuilder.certificate import evidence
from envbuilder.matrix import data
from envbuilder.matrix.catalog import SUFFIXES, Catalog, facts_of
from envbuilder.matrix.gpus import GpuNames, ascending
from envbuilder.matrix.request import accepts, label, parse_driver, requested
from envbuilder.matrix.rules import PACKAGES, UNKNOWN, Problem, Rules, holds
from envbuilder.matrix.search import Machine, Search, clashes
from envbuilder.matrix.stack import Request, Specs
from envbuilder.matrix.verdict import MatrixRow, MatrixRows, Verdict, fits_a_command, make_command
from envbuilder.matrix.versions import is_spans, within
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.paths import matrices_dir
from envbuilder.support.stack import Gpu, Hardware, Stack, serves

_SPEC_KINDS = ("conda", "wheels", "constraints", "preferences")


class Matrix:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._failed = functools.cache(lambda row_id: self.level(row_id) == "failed")
        self._stacks = data.read(data.StacksFile, folder / "stacks.toml")
        self.tables: data.Tables = dict(data.read(data.VersionsFile, folder / "versions.toml", optional=True))
        self._gpus = GpuNames(data.read(data.GpusFile, folder / "gpus.toml", optional=True).gpus)
        rules = data.read(data.RulesFile, folder / "rules.toml", optional=True).rule
        try:
            self.rules = Rules(rules, self.tables)
            self.catalog = Catalog(self._stacks, self.tables, self.rules)
            self._validate_specs()
        except ValueError as error:
            raise BadInput(f"The matrix in {folder} is inconsistent: {error}") from None

    def _validate_specs(self) -> None:
        for group in self._stacks.specs:
            if not all(name in PACKAGES and is_spans(spans) for name, spans in group.when.items()):
                raise ValueError(f"specs have a bad condition, {group.when}")
            for spec in (spec for kind in _SPEC_KINDS for spec in getattr(group, kind)):
                try:
                    spec.format_map(UNKNOWN)
                except (KeyError, IndexError, AttributeError):
                    raise ValueError(f"the spec {spec} names something that a stack does not have") from None

    @property
    def as_of(self) -> str:
        return self._stacks.as_of

    def rows(self) -> tuple[Stack, ...]:
        return self.catalog.rows

    def entries(self) -> MatrixRows:
        """The rows with their extras, and every combination of a team's file that the rules refused."""
        return MatrixRows(rows=tuple(MatrixRow(id=row.id, stack=row) for row in self.rows()))

    def matching(self, request: Request) -> list[MatrixRow]:
        """The rows that have the request's versions, and can be made for its GPUs and driver."""
        wanted, machine = requested(request), self._machine(request, Hardware())
        self.catalog.require_known(wanted)
        return [
            entry
            for entry in self.entries().rows
            if request.id in (None, entry.id)
            and _has(entry.stack, wanted)
            and not self.rules.problems(machine.facts(machine.aim(entry.stack)))
        ]

    def resolve(self, request: Request) -> Request:
        """The request with a team's row spelled out as its stack's id, its GPUs and its extras."""
        return request

    def notes(self) -> list[str]:
        """What was left out of a team's extras."""
        return []

    def parse_gpu(self, text: str) -> Gpu:
        return self._gpus.parse(text)

    def stack(self, stack_id: str) -> Stack:
        """What an id stands for, with its default targets. It may still break rules."""
        return self.catalog.from_id(stack_id)

    def level(self, stack_id: str) -> str:
        try:
            stack = self.stack(stack_id)
        except BadInput:
            return "untested"
        return self.level_of(stack)

    def level_of(self, stack: Stack) -> str:
        """Like `level`, but a result counts only if it was compiled for this stack's own targets."""
        return evidence.recorded_level(self.folder / "results", stack)

    def capabilities(self, request: Request) -> tuple[str, ...]:
        names = [name for text in request.gpus for name in text.replace(";", ",").split(",") if name.strip()]
        if request.gpus and not names:
            raise BadInput("--gpu is empty.")
        return ascending(self.parse_gpu(name).capability for name in names)

    def _machine(self, request: Request, host: Hardware) -> Machine:
        driver = parse_driver(request.driver) if request.driver is not None else ""
        if request.gpus:
            return Machine(self.capabilities(request), driver, named=True)
        return Machine(ascending(gpu.capability for gpu in host.gpus), driver or host.driver or "")

    def _search(self, request: Request, host: Hardware) -> Search:
        wanted = requested(request)
        self.catalog.require_known(wanted)
        if request.id is not None:
            stack = self.stack(request.id)
            for field, spec in wanted.items():
                if not accepts(field, spec, getattr(stack, field)):
                    raise Refused(
                        f"{stack.id} has {label(field)} {getattr(stack, field)}, not {spec}.",
                        hint="Leave out one of the two.",
                    )
            wanted = {field: f"=={getattr(stack, field)}" for field in ("torch", "cuda", "python", *SUFFIXES)}
            wanted |= {"torch_cuda": stack.torch_cuda, "torch_source": stack.torch_source}
        return Search(self.catalog, wanted, self._machine(request, host), request.extras, self._failed)

    def _refuse(self, search: Search, request: Request) -> Verdict:
        stack = search.as_asked()
        nearest = search.nearest(stack)
        verdict = Verdict(
            ok=False, stack=stack, level=self.level_of(stack), problems=tuple(search.problems(stack))
        )
        if nearest is None:
            return verdict
        unpinned = clashes(self.rules, facts_of(nearest), request.extras)
        command = make_command(nearest, request, named_gpus=search.machine.named, unpinned=unpinned)
        return verdict.model_copy(
            update={
                "nearest": nearest,
                "nearest_level": self.level_of(nearest),
                "command": command,
                "lacks_extras": not fits_a_command(request.extras),
            }
        )

    def _choices(self, search: Search) -> tuple[Stack | None, Stack | None]:
        """The first choice and, if that needs PyTorch's index, the one from PyPI."""
        working = search.working()
        first = next(working, None)
        if first is None or first.torch_source == "pypi" or "torch_source" in search.asked:
            return first, None
        return first, next((stack for stack in working if stack.torch_source == "pypi"), None)

    def select(
        self, request: Request, host: Hardware, *, pytorch_index_reachable: Callable[[], bool] = lambda: True
    ) -> Stack:
        """The stack to make. The host's glibc plays no part, so that any machine can lock."""
        search = self._search(request, host)
        first, second = self._choices(search)
        if first is None:
            raise self._refuse(search, request).refusal()
        return second if second and not pytorch_index_reachable() else first

    def check(self, request: Request, host: Hardware) -> Verdict:
        search = self._search(request, host)
        stack, fallback = self._choices(search)
        if stack is None:
            return self._refuse(search, request)
        return Verdict(
            ok=True,
            stack=stack,
            level=self.level_of(stack),
            warnings=(*self.rules.warnings(search.machine.facts(stack)), *self._old_glibc(host)),
            command=make_command(stack, request, named_gpus=search.machine.named),
            lacks_extras=not fits_a_command(request.extras),
            fallback=fallback,
        )

    def _old_glibc(self, hardware: Hardware) -> list[Problem]:
        floor = self._stacks.glibc
        if not hardware.glibc or within(hardware.glibc, f"{floor}.."):
            return []
        message = f"An environment needs glibc {floor} or newer, not {hardware.glibc}. Use an image here."
        return [
            Problem(rule="glibc", message=message, source="the sysroot that the ops are compiled against")
        ]

    def problems(self, stack: Stack, hardware: Hardware) -> tuple[Problem, ...]:
        """Why a stack that is already chosen cannot run there. For an image, pass no glibc."""
        unserved = [
            Problem(
                rule="gpu-targets",
                message=f"The ops are compiled for compute capability {', '.join(stack.gpus)}, "
                f"which does not serve the {gpu.name} ({gpu.capability}).",
                source="CUDA's binary compatibility: code for X.y runs on X.z where z is at least y",
            )
            for gpu in dict.fromkeys(hardware.gpus)
            if not serves(stack.gpus, gpu.capability)
        ]
        return (
            *self.rules.problems(self._machine(Request(), hardware).facts(stack)),
            *unserved,
            *self._old_glibc(hardware),
        )

    def warnings(self, stack: Stack, hardware: Hardware) -> tuple[Problem, ...]:
        """What works less well than a user would expect."""
        return tuple(self.rules.warnings(self._machine(Request(), hardware).facts(stack)))

    def specs(self, stack: Stack) -> Specs:
        facts = facts_of(stack)
        groups = [group for group in self._stacks.specs if holds(group.when, facts)]
        conda, wheels, constraints, preferences = (
            [
                spec.format_map({**facts, "glibc": self._stacks.glibc})
                for group in groups
                for spec in getattr(group, kind)
            ]
            for kind in _SPEC_KINDS
        )
        limits: dict[str, dict[str, None]] = {}
        for limit in self.rules.limits(facts):
            limits.setdefault(limit.package, {})[limit.specifier] = None
        for package, specifiers in limits.items():
            spec = package + ",".join(specifiers)
            if package in conda:
                conda[conda.index(package)] = spec
            else:
                constraints.append(spec)
        return Specs(
            conda=tuple(conda),
            wheels=tuple(wheels),
            constraints=tuple(constraints),
            preferences=tuple(preferences),
            as_of=self.as_of,
            glibc=self._stacks.glibc,
        )


def _has(stack: Stack, wanted: Mapping[str, str]) -> bool:
    return all(accepts(field, spec, getattr(stack, field)) for field, spec in wanted.items())


_load = functools.cache(Matrix)


def load_matrix() -> Matrix:
    return _load(matrices_dir())


def satisfies(stack: Stack, request: Request) -> bool:
    """Whether an existing lock or image answers the versions, id, source and GPUs, extras aside."""
    if request.id is not None and request.id.strip().lower() != stack.id:
        return False
    if not _has(stack, requested(request)):
        return False
    return not request.gpus or all(serves(stack.gpus, gpu) for gpu in load_matrix().capabilities(request))
