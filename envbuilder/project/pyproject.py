"""A package's own account of what it needs: pyproject.toml, with uv's tables, or else its build backend."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from packaging.utils import canonicalize_name
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from envbuilder.matrix.stack import Editable
from envbuilder.project import poetry, requirements_txt
from envbuilder.project.model import Project, ever_applies
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text, read_toml
from envbuilder.support.record import first_problem

FILES = ("pyproject.toml", "setup.py", "setup.cfg")


class _Table(BaseModel):
    """A part of the file. Keys that say nothing of dependencies are other tools' business."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), defer_build=True)


class Metadata(_Table):
    name: str = ""
    requires_python: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    dynamic: list[str] = []


class _Source(_Table):
    git: str = ""
    rev: str = ""
    tag: str = ""
    branch: str = ""
    subdirectory: str = ""
    url: str = ""
    path: str = ""
    workspace: bool = False
    index: str = ""
    marker: str = ""
    extra: str = ""
    group: str = ""


class _Index(_Table):
    name: str = ""
    url: str
    explicit: bool = False


class _Uv(_Table):
    sources: dict[str, Annotated[list[_Source], BeforeValidator(poetry.listed)]] = {}
    index: list[_Index] = []
    index_url: str = ""
    extra_index_url: list[str] = []
    constraint_dependencies: list[str] = []
    override_dependencies: list[str] = []
    dev_dependencies: list[str] = []
    exclude_newer: object = ""
    package: bool | None = None
    workspace: dict[str, list[str]] = {}


class _Tools(_Table):
    uv: _Uv = Field(default_factory=_Uv)
    poetry: dict[str, Any] = {}


class _File(_Table):
    project: Metadata | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    build_system: dict[str, Any] = {}
    tool: _Tools = Field(default_factory=_Tools)


def _parsed(path: Path) -> _File:
    try:
        return _File.model_validate(read_toml(path))
    except ValidationError as error:
        raise BadInput(f"{path}: {first_problem(error)}.") from None


def read_folder(
    project: Project,
    folder: Path,
    extras: Sequence[str],
    groups: Sequence[str],
    *,
    install: bool | None,
    file: Path | None = None,
) -> bool:
    """Whether it has anything to read. With `install` None, it is installed if it says how to be built."""
    if file and file.suffix.lower() != ".toml":
        read_text(file)  # it must be there
        file = None
    path = file or folder / FILES[0]
    document = _parsed(path) if file or path.is_file() else _File()
    setups = [folder / name for name in FILES[1:] if (folder / name).is_file()]
    setups = [setup for setup in setups if setup.suffix == ".py" or "[options" in read_text(setup)]
    metadata, uv = document.project, document.tool.uv
    open_fields = {"dependencies", "requires-python", *(["optional-dependencies"] if extras else [])}
    if "dependencies" in document.tool.poetry and not (metadata and metadata.dependencies):
        read = poetry.as_standard(document.tool.poetry, path)
        metadata = Metadata.model_validate(
            {**read, **(metadata.model_dump(by_alias=True, exclude_defaults=True) if metadata else {})}
        )
    elif open_fields.intersection(metadata.dynamic) if metadata else setups:
        from envbuilder.project.backend import built_metadata

        path = path if metadata else setups[0]
        metadata = Metadata.model_validate(built_metadata(folder, document.build_system, path))
    if metadata is None and not document.dependency_groups:
        return False
    reader = _Reader(project, path, document, metadata or Metadata(), {*extras, *groups})
    reader.read(extras, groups)
    virtual = uv.package is False or document.tool.poetry.get("package-mode") is False
    if install is None:
        install = bool(document.build_system or setups or uv.package) and not virtual
    if install and reader.name:
        project.editables.append(Editable(name=reader.name, path=str(folder.resolve())))
    return True


class _Reader:
    def __init__(
        self, project: Project, path: Path, document: _File, metadata: Metadata, chosen: set[str]
    ) -> None:
        self.project, self.path, self.metadata, self.chosen = project, path, metadata, chosen
        self.name, self.uv, self.poetry = (
            canonicalize_name(metadata.name),
            document.tool.uv,
            document.tool.poetry,
        )
        self.lists: dict[str, dict[str, list[Any]]] = {"extra": {}, "group": {}}
        dev = {"dev": self.uv.dev_dependencies} if self.uv.dev_dependencies else {}
        tables: list[tuple[str, Mapping[str, list[Any]]]] = [
            ("extra", metadata.optional_dependencies),
            *(
                ("group", table)
                for table in (document.dependency_groups, dev, poetry.groups(self.poetry, path))
            ),
        ]
        for kind, table in tables:
            for name, lines in table.items():
                self.lists[kind].setdefault(canonicalize_name(name), []).extend(lines)
        self.done: set[tuple[str, str]] = set()

    def read(self, extras: Sequence[str], groups: Sequence[str]) -> None:
        project, origin, uv = self.project, str(self.path), self.uv
        project.add_spec("python", self.metadata.requires_python, origin)
        for line in self.metadata.dependencies:
            self._line(line, origin)
        for kind, names in (("extra", extras), ("group", groups)):
            for name in names:
                self._list(kind, name)
        for line in uv.constraint_dependencies:
            requirements_txt.read_line(project, line, origin, self.path.parent, constraint=True)
        for line in uv.override_dependencies:
            requirements_txt.refuse_credentials(line, origin)
            project.force(requirements_txt.parse(line, origin), origin)
        general = [index.url for index in uv.index if not index.explicit]
        for url in filter(
            None, (*general, uv.index_url, *uv.extra_index_url, *poetry.indexes(self.poetry, self.path))
        ):
            requirements_txt.read_index(project, "--extra-index-url", url, origin)
        if day := re.match(r"\d{4}-\d\d-\d\d", str(uv.exclude_newer)):
            project.as_of = project.as_of or day[0]

    def _list(self, kind: str, name: str) -> None:
        if name not in self.lists[kind]:
            known = ", ".join(self.lists[kind]) or "none"
            raise BadInput(f"{self.path} has no {kind} {name[:80]!r}.", hint=f"Its {kind}s: {known}.")
        if (kind, name) not in self.done:
            self.done.add((kind, name))
            for line in self.lists[kind][name]:
                if isinstance(line, dict):
                    self._list("group", canonicalize_name(line.get("include-group", "")))
                else:
                    self._line(line, f"{self.path}, {kind} {name}")

    def _line(self, line: str, origin: str) -> None:
        requirements_txt.refuse_credentials(line, origin)
        requirement = requirements_txt.parse(line, origin)
        name, extras = canonicalize_name(requirement.name), sorted(map(canonicalize_name, requirement.extras))
        if name == self.name:
            for extra in extras:
                self._list("extra", extra)
            return
        source = next(self._sources(name, origin), _Source())
        if source.git:
            revision = source.rev or source.tag or source.branch
            requirement.url = poetry.git_url(source.git, revision, source.subdirectory)
        elif source.path or source.workspace:
            local = self.path.parent / source.path if source.path else self._member(name)
            requirement.url = local.resolve().as_uri()
        elif source.url:
            requirement.url = source.url
        for index in self.uv.index:
            if source.index and index.name == source.index:
                requirements_txt.read_index(self.project, "--extra-index-url", index.url, origin)
        if requirement.url:
            requirement.specifier = type(requirement.specifier)()
            requirements_txt.refuse_credentials(requirement.url, origin)
        requirements_txt.add(self.project, requirement, origin, self.path.parent)

    def _sources(self, name: str, origin: str) -> Iterator[_Source]:
        for listed, sources in self.uv.sources.items():
            for source in sources if canonicalize_name(listed) == name else ():
                condition = canonicalize_name(source.extra or source.group)
                marker = (
                    requirements_txt.parse(f"x; {source.marker}", origin).marker if source.marker else None
                )
                if (not condition or condition in self.chosen) and ever_applies(marker, origin):
                    yield source

    def _member(self, name: str) -> Path:
        """A package of uv's workspace, whose root is this folder or one above it."""
        for root in self.path.resolve().parents:
            members = _parsed(root / FILES[0]).tool.uv.workspace if (root / FILES[0]).is_file() else {}
            patterns = [pattern for pattern in members.get("members", ()) if not Path(pattern).is_absolute()]
            for pattern in (".", *patterns) if members else ():
                for path in sorted(root.glob(f"{pattern}/{FILES[0]}")):
                    if canonicalize_name((_parsed(path).project or Metadata()).name) == name:
                        return path.parent
        raise BadInput(f"{self.path}: {name} is said to be in the workspace, and no member has that name.")
