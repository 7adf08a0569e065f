"""What the user asked for. Every command loads this, so the matrix is imported only when it is needed."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter

if TYPE_CHECKING:
    from envbuilder.matrix import Matrix, Request, TorchSource

SOURCE_VARIABLE = "ENVBUILDER_TORCH_SOURCE"


@dataclass(frozen=True)
class StackFlags:
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    deepspeed: str | None = None
    triton: str | None = None
    bitsandbytes: str | None = None
    gpus: Sequence[str] | None = None
    driver: str | None = None
    packages: Sequence[str] | None = None
    files: Sequence[Path] | None = None
    id: str | None = None
    torch_source: str | None = None
    matrix_file: Path | None = None

    def matrix(self) -> "Matrix":
        return self._matrix

    def request(self) -> "Request":
        """Everything that is asked for: the flags, the pins and extras in the files, and a team's row."""
        return self._request

    def explicit_request(self) -> "Request":
        """Without the variable: which index this site can reach says nothing about what exists already."""
        return self._request if self.torch_source else self._request.model_copy(update={"torch_source": None})

    def filter(self) -> "Request":
        """The request as a way to narrow a list of rows: the environment plays no part, and ids stay whole."""
        return self._asked(_source(self.torch_source, "--torch-source"))

    @functools.cached_property
    def _matrix(self) -> "Matrix":
        from envbuilder.matrix import load_matrix

        if self.matrix_file is None:
            return load_matrix()
        from envbuilder.project.team import TeamMatrix

        matrix = TeamMatrix(load_matrix(), self.matrix_file, self._torch_source())
        _tell(matrix.notes())
        return matrix

    @functools.cached_property
    def _request(self) -> "Request":
        return self._asked(self._torch_source(), resolve=True)

    def _torch_source(self) -> "TorchSource | None":
        if self.torch_source or self.id:
            return _source(self.torch_source, "--torch-source")
        return _source(os.environ.get(SOURCE_VARIABLE), SOURCE_VARIABLE)

    def _asked(self, source: "TorchSource | None", *, resolve: bool = False) -> "Request":
        from envbuilder.matrix import Request

        named = {
            name: getattr(self, name)
            for name in Request.model_fields
            if name not in ("extras", "origins", "arguments")
        }
        request = Request.model_validate(named | {"torch_source": source, "gpus": self.gpus or ()})
        if resolve and self.matrix_file:
            request = self.matrix().resolve(request)
        if self.packages or self.files:
            from envbuilder.project.reading import read_project

            project = read_project(self.packages or (), self.files or ())
            _tell(project.notes)
            request = project.apply(request, self.matrix().catalog)
        return request


def _source(text: str | None, where: str) -> "TorchSource | None":
    source = (text or "").strip().lower()
    if source not in ("", "pypi", "pytorch"):
        raise BadInput(f"{where} must be pypi or pytorch, not {source!r}.")
    return cast("TorchSource | None", source or None)


def _tell(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        Reporter().say(f"note: {note}")


@dataclass(frozen=True)
class MakeOptions:
    """The flags of `make`. `lock` has those up to `use_pins`."""

    flags: StackFlags
    out: Path | None = None  # None: a folder named after the stack, here
    ops: Sequence[str] = ()
    native: bool = False
    update: bool = False
    use_pins: bool = True
    lock_file: Path | None = None
    image: bool = False
    base: str | None = None
    build_only: bool = False
    scripts: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if self.base and not self.image:
            raise BadInput("--base applies to --image only.")
        if self.lock_file and self.update:
            raise BadInput(
                "--lock installs a lock as it is, and --update solves a new one. Give one of them."
            )

    @property
    def names_versions(self) -> bool:
        others = {"torch_source", "gpus", "driver", "extras"}
        return bool(self.flags.request().model_dump(exclude=others, exclude_none=True))

    @property
    def names_extras(self) -> bool:
        """True even where the given files list none."""
        extras = self.flags.request().extras
        return bool(self.flags.packages or self.flags.files or extras.wheels or extras.conda)
