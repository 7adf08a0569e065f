"""What the matrix returns: its rows, and the verdict on a request."""

import shlex
from collections.abc import Collection, Iterable

from envbuilder.matrix.request import accepts, requested, specified
from envbuilder.matrix.rules import NO_TOOLCHAIN, Problem
from envbuilder.matrix.stack import Extras, Request
from envbuilder.matrix.versions import build_tag
from envbuilder.support.errors import Refused
from envbuilder.support.record import Record
from envbuilder.support.stack import Stack

_MOST_EXTRAS_IN_A_COMMAND = 8


class MatrixRow(Record):
    id: str  # the stack's id; a team's row adds its GPUs and the name of its extras
    stack: Stack
    extras: Extras = Extras()


class Refusal(Record):
    combination: dict[str, str]  # as the team's file has it
    problems: tuple[Problem, ...]

    def __str__(self) -> str:
        asked = ", ".join(f"{name} {value}" for name, value in self.combination.items())
        return f"{asked}: {' '.join(problem.message for problem in self.problems)}"


class MatrixRows(Record):
    rows: tuple[MatrixRow, ...]
    refused: tuple[Refusal, ...] = ()


class Verdict(Record):
    ok: bool
    stack: Stack  # what the request means, whether or not it works
    level: str  # of `stack`: certified, compiled, failed or untested
    problems: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()
    nearest: Stack | None = None  # None when ok, or when nothing runs on the GPUs and driver
    nearest_level: str | None = None
    command: str | None = None  # makes `stack` when ok, and else `nearest`
    lacks_extras: bool = False  # the user's extras are too many for `command`
    fallback: Stack | None = None  # what `make` takes if PyTorch's index cannot be reached
    origins: tuple[str, ...] = ()  # the requirements that the problems are about, and where each is
    overrides: tuple[str, ...] = ()  # what --override takes to get `nearest`
    unjudged: tuple[str, ...] = ()  # the extras that the matrix can say nothing about

    def headline(self) -> str:
        rules = {problem.rule for problem in self.problems}
        if rules == {NO_TOOLCHAIN}:
            return f"{summary(self.stack)} are compatible, but envbuilder has no CUDA {self.stack.cuda} toolchain"
        return (
            "No stack has these versions"
            if "unknown-version" in rules
            else f"{summary(self.stack)} cannot work"
        )

    def advice(self) -> str:
        extras = "\nAdd your -r and --with, without any pin that clashes." if self.lacks_extras else ""
        if self.ok:
            return f"To make it{', with your -r and --with added' if extras else ''}:\n  {self.command}"
        if self.nearest is None:
            return (
                "No stack runs on this GPU and driver. To build for another machine, name its GPU with --gpu."
            )
        return f"The nearest that works is {summary(self.nearest)} ({self.nearest_level}):\n  {self.command}{extras}"

    def refusal(self) -> "Incompatible":
        return Incompatible(self)


class Incompatible(Refused):
    """The rules allow no stack for a request."""

    def __init__(self, verdict: Verdict) -> None:
        reasons = "".join(f"\n  - {problem.message} [{problem.rule}]" for problem in verdict.problems)
        origins = f"\nAsked for: {', '.join(verdict.origins)}." if verdict.origins else ""
        super().__init__(f"{verdict.headline()}:{reasons}{origins}", hint=verdict.advice())
        self.verdict = verdict


def summary(stack: Stack) -> str:
    return (
        f"torch {stack.torch}+{build_tag(stack.torch_cuda)}, CUDA {stack.cuda}, Python {stack.python}, "
        f"DeepSpeed {stack.deepspeed}, triton {stack.triton}, bitsandbytes {stack.bitsandbytes}"
    )


def fits_a_command(extras: Extras) -> bool:
    return len(extras.wheels) <= _MOST_EXTRAS_IN_A_COMMAND and extras == Extras(wheels=extras.wheels)


def make_command(stack: Stack, request: Request, *, named_gpus: bool, unpinned: Collection[str] = ()) -> str:
    """A command for exactly this stack. The user's pins on the `unpinned` packages are left off."""
    words = ["envbuilder", "make", "--id", stack.id]
    if named_gpus:
        words += ["--gpu", ",".join(stack.gpus)]
    if request.driver:
        words += ["--driver", request.driver.strip()]
    extras = request.extras if fits_a_command(request.extras) else Extras()
    loose = {str(pin): name for name in unpinned for pin in specified(extras).get(name, ())}
    for wheel in extras.wheels:
        words += ["--with", loose.get(wheel, wheel)]
    return shlex.join(words)


def overrides_for(stack: Stack, request: Request, unpinned: Iterable[str]) -> tuple[str, ...]:
    """What sets aside all that a project says against this stack. Nothing, if a flag is against it too."""
    against = {
        "torch" if field == "torch_cuda" else field
        for field, spec in requested(request).items()
        if not accepts(field, spec, getattr(stack, field))
    }
    if request.id or any(
        not request.origins_of(field) or f"--{field}" in request.arguments for field in against
    ):
        return ()
    # What follows from torch is only unpinned, since the extras may yet move torch.
    named = {field: f"=={getattr(stack, field)}" for field in ("torch", "cuda", "python")}
    return (*(field + named.get(field, "") for field in sorted(against)), *unpinned)


def command_with(verb: str, request: Request, overrides: Iterable[str], without: Iterable[str] = ()) -> str:
    """The user's own command, with more flags. Of two overrides for one package, the last counts."""
    words = ["envbuilder", verb, *request.arguments] if request.arguments else []
    for flag, values in (("--override", overrides), ("--without", without)):
        words += [word for value in values for word in (flag, value)]
    return shlex.join(words)
