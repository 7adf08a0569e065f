"""The rows of a matrix with their extras, and the combinations that did not become rows."""

from envbuilder.matrix.rules import Problem
from envbuilder.matrix.stack import Extras, Stack
from envbuilder.support.record import Record


class Entry(Record):
    id: str  # the stack's id; a team's row adds its GPUs and the name of its extras
    stack: Stack
    extras: Extras = Extras()


class Refusal(Record):
    combination: dict[str, str]  # as the team's file has it
    problems: tuple[Problem, ...]

    def __str__(self) -> str:
        asked = ", ".join(f"{name} {value}" for name, value in self.combination.items())
        return f"{asked}: {' '.join(problem.message for problem in self.problems)}"


class Entries(Record):
    rows: tuple[Entry, ...]
    refused: tuple[Refusal, ...] = ()
