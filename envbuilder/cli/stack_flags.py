"""The flags that describe a stack, shared by every command that takes one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from envbuilder.workflow.options import SOURCE_VARIABLE
from envbuilder.workflow.options import StackFlags as StackFlags

Command = Callable[..., None]


def option(flag: str, metavar: str, text: str, kind: Any = str) -> Any:
    return Annotated[kind | None, typer.Option(flag, metavar=metavar, help=text, show_default=False)]


_OPTIONS = {
    "torch": option("--torch", "VERSION", "torch: 2.4, 2.4.1, 2.4.1+cu124 or '>=2.4'."),
    "cuda": option("--cuda", "VERSION", "The CUDA toolkit: 12.4, 12.4.1 or cu124."),
    "python": option("--python", "VERSION", "Python, as major.minor."),
    "deepspeed": option("--deepspeed", "VERSION", "DeepSpeed."),
    "triton": option("--triton", "VERSION", "triton."),
    "bitsandbytes": option("--bitsandbytes", "VERSION", "bitsandbytes."),
    "gpus": option(
        "--gpu",
        "GPU",
        "Build for these GPUs, not this machine's: h100, sm_90, 9.0. Repeat it, or use commas.",
        list[str],
    ),
    "driver": option("--driver", "VERSION", "The NVIDIA driver that it must run on."),
    "packages": option("--with", "SPEC", "Add this package to the lock. Repeatable.", list[str]),
    "files": Annotated[
        list[Path] | None,
        typer.Option(
            "-r",
            "--requirements",
            metavar="FILE",
            help="A requirements.txt, environment.yml or pyproject.toml.",
        ),
    ],
    "id": option("--id", "ID", "Exactly this stack, as `list` or `check` names it."),
    "torch_source": option(
        "--torch-source", "pypi|pytorch", f"Take torch from there only. [env: {SOURCE_VARIABLE}]"
    ),
    "matrix_file": option("--matrix", "FILE", "A team's matrix file, whose rows --id then names.", Path),
}
_PROJECT = Annotated[
    Path | None,
    typer.Argument(metavar="PROJECT", help="A project's folder, such as `.`.", show_default=False),
]
_OF_A_PROJECT = {
    "without": option("--without", "NAME", "Remove this package, extra, group or override.", list[str]),
    "extras": option("--extra", "NAME", "Add these optional dependencies of the project.", list[str]),
    "groups": option("--group", "NAME", "Add this dependency group of the project.", list[str]),
    "overrides": option("--override", "SPEC", "Replace what the project says of one package.", list[str]),
    "as_of": option("--as-of", "DATE", "Take unpinned packages as they were on this day."),
    "from_python": option("--from", "PYTHON", "Take the packages of this venv or conda environment.", Path),
}


def with_flags(
    name: str, options: Mapping[str, Any], build: Callable[..., object]
) -> Callable[[Command], Command]:
    """Put these options in place of a command's parameter `name`, which gets what `build` makes of them."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [inspect.Parameter(key, keyword, default=None, annotation=kind) for key, kind in options.items()]

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters.values()
        parameters = [p for one in own for p in (shared if one.name == name else [one.replace(kind=keyword)])]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            command(**{name: build(**{key: arguments.pop(key) for key in options})}, **arguments)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


with_stack_flags = with_flags("flags", _OPTIONS, StackFlags)
with_project_flags = with_flags("flags", {"project": _PROJECT, **_OPTIONS, **_OF_A_PROJECT}, StackFlags)
