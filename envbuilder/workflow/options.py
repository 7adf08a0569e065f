"""What the user asked for. Every command loads this, so the matrix is imported only when it is needed."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter

if TYPE_CHECKING:
    from envbuilder.matrix import Matrix, Request, TorchSource
    from envbuilder.project.interpreter import Interpreter
    from envbuilder.project.model import Project

SOURCE_VARIABLE = "ENVBUILDER_TORCH_SOURCE"
VERSIONS = ("id", "torch", "cuda", "python", "deepspeed", "triton", "bitsandbytes")
# The fields whose flags have other names. The second lot add to what [tool.envbuilder] says.
_FLAGS = {"gpus": "gpu", "matrix_file": "matrix", "from_python": "from"}
_ADDED = {"packages": "with", "without": "without", "files": "requirements", "extras": "extra"}
_ADDED |= {"groups": "group", "overrides": "override"}


def _flag(name: str) -> str:
    return {**_FLAGS, **_ADDED}.get(name, name.replace("_", "-"))


@dataclass(frozen=True)
class StackFlags:
    """As they are on the command line. `configured` adds the project's own."""

    project: Path | None = None
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    deepspeed: str | None = None
    triton: str | None = None
    bitsandbytes: str | None = None
    gpus: Sequence[str] | None = None
    driver: str | None = None
    packages: Sequence[str] | None = None
    without: Sequence[str] | None = None
    files: Sequence[Path] | None = None
    extras: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    overrides: Sequence[str] | None = None
    as_of: str | None = None
    from_python: Path | None = None
    id: str | None = None
    torch_source: str | None = None
    matrix_file: Path | None = None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The project's [tool.envbuilder], with its paths from here."""
        if self.project is None:
            return {}
        if not self.project.is_dir():
            hint = "Name a file with -r." if self.project.exists() else "PROJECT is a folder, such as `.`."
            raise BadInput(f"{self.project} is not a folder.", hint=hint)
        from envbuilder.project.settings import read_settings

        return read_settings(self.project)

    @functools.cached_property
    def configured(self) -> "StackFlags":
        merged: dict[str, Any] = {}
        for name in (one.name for one in fields(self)):
            given, table = getattr(self, name), self.settings.get(_flag(name))
            if table and name in _ADDED:
                merged[name] = (*table, *(given or ()))
            elif table and not given and not (self.id and name in VERSIONS):
                merged[name] = table
        return replace(self, **merged) if merged else self

    @property
    def words(self) -> tuple[str, ...]:
        """The same flags, for a command that is shown."""
        words = [str(self.project)] if self.project else []
        for name in (one.name for one in fields(self)[1:]):
            value = getattr(self, name)
            for one in [value] if isinstance(value, str | Path) else value or ():
                words += ["-r" if name == "files" else f"--{_flag(name)}", str(one)]
        return tuple(words)

    @property
    def versions(self) -> dict[str, str]:
        return {name: text for name in VERSIONS if (text := getattr(self, name))}

    def matrix(self) -> "Matrix":
        return self._matrix

    @functools.cached_property
    def _matrix(self) -> "Matrix":
        from envbuilder.matrix import load_matrix

        flags = self.configured
        if flags.matrix_file is None:
            return load_matrix()
        from envbuilder.project.team import TeamMatrix

        matrix = TeamMatrix(load_matrix(), flags.matrix_file, flags._torch_source())
        _tell(matrix.notes())
        return matrix

    def request(self) -> "Request":
        """Everything that is asked for: the flags, the pins and extras in the files, and a team's row."""
        return self._request

    def explicit_request(self) -> "Request":
        """Without the variable: which index this site can reach says nothing about what exists already."""
        named = self.configured.torch_source
        return self._request if named else self._request.model_copy(update={"torch_source": None})

    def filter(self) -> "Request":
        """The request as a way to narrow a list of rows: the environment plays no part, and ids stay whole."""
        return self._asked(_source(self.configured.torch_source, "--torch-source"))

    @property
    def interpreter(self) -> "Interpreter | None":
        return _interpreter(self.from_python) if self.from_python else None

    @functools.cached_property
    def _request(self) -> "Request":
        request = self._asked(self.configured._torch_source(), resolve=True)
        if self.interpreter:
            from envbuilder.host import hardware

            return self.interpreter.nearest(request, self.matrix(), hardware())
        return request

    def _torch_source(self) -> "TorchSource | None":
        if self.torch_source or self.id:
            return _source(self.torch_source, "--torch-source")
        return _source(os.environ.get(SOURCE_VARIABLE), SOURCE_VARIABLE)

    def _asked(self, source: "TorchSource | None", *, resolve: bool = False) -> "Request":
        from envbuilder.matrix import Request

        flags = self.configured
        named = {name: getattr(flags, name) for name in (*VERSIONS, "driver")}
        request = Request(**named, torch_source=source, gpus=tuple(flags.gpus or ()), arguments=self.words)
        if resolve and flags.matrix_file:
            request = self.matrix().resolve(request)
        if (
            flags.project
            or flags.from_python
            or flags.as_of is not None
            or any(getattr(flags, name) for name in _ADDED)
        ):
            project = flags.read()
            _tell(project.notes)
            request = project.apply(request, self.matrix().catalog)
        return request

    def read(self) -> "Project":
        """Beside a project, an interpreter gives only versions."""
        from envbuilder.project.reading import read_project

        return read_project(
            self.packages or (),
            self.files or (),
            folder=self.project,
            extras=self.extras or (),
            groups=self.groups or (),
            overrides=self.overrides or (),
            without=self.without or (),
            as_of=self.as_of,
            interpreter=None if self.project else self.interpreter,
        )


@functools.cache
def _interpreter(python: Path) -> "Interpreter":
    from envbuilder.project.interpreter import read_interpreter

    return read_interpreter(python)


def _source(text: str | None, where: str) -> "TorchSource | None":
    source = (text or "").strip().lower()
    if source not in ("", "pypi", "pytorch"):
        raise BadInput(f"{where} must be pypi or pytorch, not {source!r}.")
    return cast("TorchSource | None", source or None)


_told: set[str] = set()


def _tell(notes: Sequence[str]) -> None:
    """Once each, though the files may be read again."""
    for note in notes:
        if note not in _told:
            _told.add(note)
            Reporter().say(f"note: {note}")


@dataclass(frozen=True)
class MakeOptions:
    """The flags of `make`. `lock` has those up to `locked`."""

    flags: StackFlags
    out: Path | None = None  # None: the project, or else a folder named after the stack, here
    ops: Sequence[str] = ()
    native: bool = False
    update: bool = False
    use_pins: bool = True
    upgrade: Sequence[str] = ()
    locked: bool = False
    lock_file: Path | None = None
    image: bool = False
    base: str | None = None
    build_only: bool = False
    scripts: Sequence[Path] = ()
    require: str | None = None

    def __post_init__(self) -> None:
        if self.base and not self.image:
            raise BadInput("--base applies to --image only.")
        if (self.lock_file or self.locked) and (self.update or self.upgrade):
            keeps, moves = (
                "--lock" if self.lock_file else "--locked",
                "--update" if self.update else "--upgrade-package",
            )
            raise BadInput(f"{keeps} takes a lock as it is, and {moves} solves a new one. Give one of them.")

    def configured(self) -> "MakeOptions":
        """With what [tool.envbuilder] says wherever the command line says nothing.

        Inside a project that has a lock, a command that names no other stack, file or folder is about that project.
        """
        flags = self.flags
        others = (self.out, self.lock_file, flags.versions, flags.files, flags.from_python, flags.matrix_file)
        if not (flags.project or any(others)):
            from envbuilder.workflow.folder import Folder

            if (folder := Folder.above(Path.cwd())) and folder.has_project:
                flags = replace(flags, project=Path(os.path.relpath(folder.root)))
        table = flags.settings
        return replace(
            self,
            flags=flags,
            ops=self.ops or table.get("ops", ()),
            native=self.native or table.get("native", False),
            use_pins=self.use_pins and not table.get("no-pins"),
            base=self.base or (table.get("base") if self.image else None),
            scripts=() if self.build_only else (*table.get("check", ()), *self.scripts),
            require=self.require or table.get("require", "").lower() or None,
        )
