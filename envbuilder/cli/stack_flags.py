"""The flags that describe a stack, shared by every command that takes one."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer

from envbuilder.support.errors import BadInput
from envbuilder.support.progress import printable

if TYPE_CHECKING:
    from envbuilder.matrix import Matrix, Request, TorchSource

T = TypeVar("T")

_SOURCE_VARIABLE = "ENVBUILDER_TORCH_SOURCE"


def _one(flag: str, metavar: str, text: str, kind: Any = str) -> Any:
    return Annotated[kind | None, typer.Option(flag, metavar=metavar, help=text, show_default=False)]


_OPTIONS = {
    "torch": _one("--torch", "VERSION", "torch: 2.4, 2.4.1, 2.4.1+cu124 or '>=2.4'."),
    "cuda": _one("--cuda", "VERSION", "The CUDA toolkit: 12.4, 12.4.1 or cu124."),
    "python": _one("--python", "VERSION", "Python, as major.minor."),
    "deepspeed": _one("--deepspeed", "VERSION", "DeepSpeed."),
    "triton": _one("--triton", "VERSION", "triton."),
    "bitsandbytes": _one("--bitsandbytes", "VERSION", "bitsandbytes."),
    "gpus": _one(
        "--gpu",
        "GPU",
        "Build for these GPUs, not this machine's: h100, sm_90, 9.0. Repeat it, or use commas.",
        list[str],
    ),
    "driver": _one("--driver", "VERSION", "The NVIDIA driver that it must run on."),
    "packages": _one("--with", "SPEC", "A package to solve into the same lock. Repeatable.", list[str]),
    "files": Annotated[
        list[Path] | None,
        typer.Option(
            "-r", "--requirements", metavar="FILE", help="A requirements.txt or environment.yml. Repeatable."
        ),
    ],
    "id": _one("--id", "ID", "Exactly this stack, as `list` or `check` names it."),
    "torch_source": _one(
        "--torch-source", "pypi|pytorch", f"Take torch from there only. [env: {_SOURCE_VARIABLE}]"
    ),
    "matrix_file": _one("--matrix", "FILE", "A team's matrix file, whose rows --id then names.", Path),
}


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

    @property
    def given(self) -> bool:
        """Whether any stack flag is on the command line. The environment does not count."""
        return any(getattr(self, field.name) not in (None, [], ()) for field in fields(self))

    def matrix(self) -> "Matrix":
        return self._matrix

    def request(self) -> "Request":
        """Everything that is asked for: the flags, the pins and extras in the files, and a team's row."""
        return self._request

    def filter(self) -> "Request":
        """The request as a way to narrow a list of rows: the environment plays no part, and ids stay whole."""
        return self._asked(_source(self.torch_source, "--torch-source"))

    @functools.cached_property
    def _matrix(self) -> "Matrix":
        from envbuilder.matrix import load_matrix

        if self.matrix_file is None:
            return load_matrix()
        matrix = load_matrix().with_team_file(self.matrix_file, self._torch_source())
        _tell(matrix.notes())
        return matrix

    @functools.cached_property
    def _request(self) -> "Request":
        return self._asked(self._torch_source(), resolve=True)

    def _torch_source(self) -> "TorchSource | None":
        if self.torch_source or self.id:
            return _source(self.torch_source, "--torch-source")
        return _source(os.environ.get(_SOURCE_VARIABLE), _SOURCE_VARIABLE)

    def _asked(self, source: "TorchSource | None", *, resolve: bool = False) -> "Request":
        from envbuilder.matrix import Request

        request = Request(
            id=self.id,
            torch=self.torch,
            cuda=self.cuda,
            python=self.python,
            deepspeed=self.deepspeed,
            triton=self.triton,
            bitsandbytes=self.bitsandbytes,
            torch_source=source,
            gpus=tuple(self.gpus or ()),
            driver=self.driver,
        )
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
        print(printable(f"note: {note}"), file=sys.stderr)


def with_stack_flags(command: Callable[..., T]) -> Callable[..., T]:
    """Give a Typer command every stack flag, and pass them to it as `flags: StackFlags`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [
        *(
            inspect.Parameter(f"stack_{name}", keyword, default=None, annotation=kind)
            for name, kind in _OPTIONS.items()
        ),
        *(parameter.replace(kind=keyword) for parameter in own if parameter.name != "flags"),
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> T:
        flags = StackFlags(**{name: arguments.pop(f"stack_{name}", None) for name in _OPTIONS})
        return command(flags=flags, **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
