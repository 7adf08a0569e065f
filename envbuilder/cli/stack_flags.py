"""The flags that describe a stack, shared by every command that takes one."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from envbuilder.workflow.options import SOURCE_VARIABLE
from envbuilder.workflow.options import StackFlags as StackFlags

T = TypeVar("T")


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
        "--torch-source", "pypi|pytorch", f"Take torch from there only. [env: {SOURCE_VARIABLE}]"
    ),
    "matrix_file": _one("--matrix", "FILE", "A team's matrix file, whose rows --id then names.", Path),
}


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
