"""A team's own matrix file (axes, excludes, includes and extras), and the matrix that has its rows."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from envbuilder.matrix.core import Matrix
from envbuilder.matrix.request import FIELDS, accepts, requested
from envbuilder.matrix.rules import Problem
from envbuilder.matrix.search import Search
from envbuilder.matrix.stack import Request
from envbuilder.matrix.verdict import MatrixRow, MatrixRows, Refusal
from envbuilder.project import requirements_txt
from envbuilder.project.model import Project
from envbuilder.project.reading import finished, read_project
from envbuilder.project.yaml_file import read_yaml
from envbuilder.support.errors import BadInput, Refused
from envbuilder.support.stack import Hardware, Stack, TorchSource

AXES = (*FIELDS, "gpu", "driver", "torch_source", "extras")
MOST_COMBINATIONS = 10_000
_SECTIONS = ("axes", "exclude", "include", "extras")
_SET_NAME = re.compile(r"(?!pytorch$|(?:sm|ds|bnb|triton)\d)[a-z][a-z0-9_]{0,23}")

Combination = dict[str, str]


def _mapping(value: Any, allowed: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{where} must be a mapping, with some of: {', '.join(allowed)}.")
    found = {name.strip().lower().replace("-", "_"): item for name, item in value.items()}
    if unknown := [name for name in found if name not in allowed]:
        raise BadInput(f"{where} has the unknown key {unknown[0]!r}.", hint=f"Known: {', '.join(allowed)}.")
    if len(found) < len(value):
        raise BadInput(f"{where} gives a key twice.")
    return found


def _texts(value: Any, where: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(item, str) and item.strip() for item in values):
        raise BadInput(f"{where} must be a value, or a list of values with none empty.")
    return list(dict.fromkeys(item.strip() for item in values))


class Team:
    def __init__(self, path: Path) -> None:
        self.path = path
        document = _mapping(read_yaml(path), _SECTIONS, str(path))
        extras = document.get("extras") or []
        named = extras if isinstance(extras, dict) else {"": extras}
        self.projects = {name.lower(): self._project(name.lower(), lines) for name, lines in named.items()}
        self.excludes = self._groups(document, "exclude")
        self.includes = self._groups(document, "include")
        self.axes = [self._axes(document["axes"], "axes")] if "axes" in document else []
        if not self.axes and not self.includes:
            raise BadInput(f"{path} has neither `axes` nor `include`.")
        sizes = (
            math.prod(map(len, self._with_sets(group).values())) for group in (*self.axes, *self.includes)
        )
        if (size := sum(sizes)) > MOST_COMBINATIONS:
            raise BadInput(f"{path} has {size:,} combinations, over the limit of {MOST_COMBINATIONS:,}.")

    def _project(self, name: str, lines: Any) -> Project:
        where = f"{self.path}: extras.{name}".rstrip(".")
        if name and not _SET_NAME.fullmatch(name):
            raise BadInput(f"{where} cannot end an id.", hint="Use a word of up to 24 letters, digits and _.")
        texts = _texts(lines, where) if lines else []
        files = {text: match[1] for text in texts if (match := re.fullmatch(r"(?i)-r *(.+\.ya?ml)", text))}
        project = read_project(files=[self.path.parent / file for file in files.values()])
        for text in texts:
            if text not in files:
                requirements_txt.read_line(project, text, where, self.path.parent)
        return finished(project)

    def _axes(self, value: Any, section: str) -> dict[str, list[str]]:
        where = f"{self.path}: {section}"
        axes = {name: _texts(item, f"{where}.{name}") for name, item in _mapping(value, AXES, where).items()}
        if not axes:
            raise BadInput(f"{where} has an empty entry.")
        for name, allowed in (("extras", list(self.projects)), ("torch_source", ["pypi", "pytorch"])):
            if name in axes:
                axes[name] = [text.lower() for text in axes[name]]
                if unknown := [text for text in axes[name] if text not in allowed]:
                    raise BadInput(
                        f"{where}.{name} has the unknown value {unknown[0]!r}.",
                        hint=f"Known: {', '.join(allowed) or 'none'}.",
                    )
        return axes

    def _groups(self, document: Mapping[str, Any], section: str) -> list[dict[str, list[str]]]:
        groups = document.get(section) or []
        return [self._axes(group, section) for group in (groups if isinstance(groups, list) else [groups])]

    def _with_sets(self, axes: Mapping[str, list[str]]) -> dict[str, list[str]]:
        return {**axes, "extras": axes.get("extras", list(self.projects))}

    def combinations(self, groups: list[dict[str, list[str]]]) -> Iterator[Combination]:
        for axes in map(self._with_sets, groups):
            for values in itertools.product(*axes.values()):
                yield dict(zip(axes, values, strict=True))

    def split_id(self, row_id: str) -> tuple[str, tuple[str, ...], Project]:
        """A row's id as the stack's id, the GPUs and the extras."""
        stack_id, name = row_id.strip().lower(), ""
        if "" not in self.projects:
            stack_id, _, name = stack_id.rpartition("-")
        if name not in self.projects:
            raise BadInput(
                f"{row_id} is not a row of {self.path}: those end in -{' or -'.join(self.projects)}.",
                hint="`envbuilder list --matrix FILE` shows them.",
            )
        stack_id, *gpus = re.split(r"-(?=sm\d)", stack_id)
        return stack_id, tuple(gpus), self.projects[name]


def request_of(combination: Combination) -> Request:
    named = {name: text for name, text in combination.items() if name not in ("gpu", "extras")}
    return Request.model_validate({**named, "gpus": [combination["gpu"]] if "gpu" in combination else []})


def row_id(stack: Stack, combination: Combination) -> str:
    gpus = [f"sm{target.replace('.', '')}" for target in stack.gpus if "gpu" in combination]
    return "-".join(filter(None, (stack.id, *gpus, combination["extras"])))


class TeamMatrix(Matrix):
    """The shipped rules over a team's rows. `torch_source` holds wherever the file names none."""

    def __init__(self, shipped: Matrix, path: Path, torch_source: TorchSource | None = None) -> None:
        vars(self).update(vars(shipped))
        self.team = Team(path)
        self._torch_source = torch_source
        self._entries: MatrixRows | None = None
        self._capabilities = functools.cache(lambda text: self.capabilities(Request(gpus=(text,))))
        for axes in (*self.team.axes, *self.team.includes, *self.team.excludes):
            for name, text in ((name, text) for name, texts in axes.items() for text in texts):
                try:
                    super()._search(request_of({name: text}), Hardware())
                except BadInput as error:
                    raise BadInput(f"{path}: {error.message}", hint=error.hint) from None

    def resolve(self, request: Request) -> Request:
        if request.id is None:
            shared = self.team.projects.get("")
            return shared.apply(request, self.catalog) if shared else request
        stack_id, gpus, project = self.team.split_id(request.id)
        return project.apply(
            request.model_copy(update={"id": stack_id, "gpus": request.gpus or gpus}), self.catalog
        )

    def notes(self) -> list[str]:
        return [note for project in self.team.projects.values() for note in project.notes]

    def _search(self, request: Request, host: Hardware) -> Search:
        if request.id is not None and not self.catalog.is_id(request.id):
            request = self.resolve(request)
        return super()._search(request, host)

    def stack(self, stack_id: str) -> Stack:
        if self.catalog.is_id(stack_id):
            return super().stack(stack_id)
        request = self.resolve(Request(id=stack_id))
        stack = super().stack(request.id or "")
        return stack.model_copy(update={"gpus": self.capabilities(request) or stack.gpus})

    def rows(self) -> tuple[Stack, ...]:
        return tuple(dict.fromkeys(entry.stack for entry in self.entries().rows))

    def _matches(
        self, exclude: Mapping[str, list[str]], combination: Combination, stack: Stack | None
    ) -> bool:
        """Versions are compared with the stack, so an exclude also catches what the axes left open."""

        def same(name: str, text: str) -> bool:
            if name == "gpu":
                return name in combination and self._capabilities(text) == self._capabilities(
                    combination[name]
                )
            if stack is None or name in ("extras", "driver") or text == combination.get(name):
                return text == combination.get(name)
            wanted = requested(request_of({name: text}))
            return all(accepts(field, spec, getattr(stack, field)) for field, spec in wanted.items())

        return all(any(same(name, text) for text in texts) for name, texts in exclude.items())

    def _answer(self, combination: Combination) -> tuple[Stack | None, Request, list[Problem]]:
        request = request_of(
            {"torch_source": self._torch_source, **combination} if self._torch_source else combination
        )
        try:
            request = self.team.projects[combination["extras"]].apply(request, self.catalog)
        except Refused as clash:
            return (
                None,
                request,
                [Problem(rule="extras-pin", message=clash.message, source=str(self.team.path))],
            )
        search = self._search(request, Hardware())
        if stack := next(search.working(), None):
            return stack, request, []
        stack = search.as_asked()
        return stack, request, search.problems(stack)

    def entries(self) -> MatrixRows:
        """No host plays a part, so the file gives the same rows on every machine."""
        if self._entries is None:
            rows: dict[str, MatrixRow] = {}
            refused = []
            for groups, excludes in ((self.team.axes, self.team.excludes), (self.team.includes, [])):
                for combination in self.team.combinations(groups):
                    stack, request, problems = self._answer(combination)
                    if any(self._matches(exclude, combination, stack) for exclude in excludes):
                        continue
                    if stack and not problems:
                        name = row_id(stack, combination)
                        rows.setdefault(name, MatrixRow(id=name, stack=stack, extras=request.extras))
                    else:
                        asked = {name: text for name, text in combination.items() if text}
                        refused.append(Refusal(combination=asked, problems=tuple(problems)))
            self._entries = MatrixRows(rows=tuple(rows.values()), refused=tuple(refused))
        return self._entries
