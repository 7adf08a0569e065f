"""What a log means, as a record and as people read it."""

import re
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Blame = Literal["environment", "host", "config", "code", "unknown"]
_INDENT = " " * 11
_MOST_RANKS = 16


@dataclass(frozen=True)
class Diagnosis:
    """One cause and one fix. No field holds a control character, or a credential from a URL."""

    blame: Blame
    kind: str  # a signature's name, as docs/faults.md lists them
    cause: str
    evidence: str  # up to three lines of the log, the decisive one first; empty if it shows no error
    fix: str  # ends with `command` where there is one
    pip: str | None = None  # the `pip install ...` that mends the environment as it is
    command: str | None = None  # the `envbuilder make ...` that replaces a faulty environment
    where: str | None = None  # the frame that raised: "train.py, line 12, in main"
    ranks: tuple[int, ...] = ()  # the ranks that printed this same error
    versions: dict[str, str] = field(default_factory=dict)  # what the log shows of the stack
    problems: tuple[str, ...] = ()  # what the matrix's rules say against those versions
    set_aside: tuple[str, ...] = ()  # what looks alarming in the log and is not the cause

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _row(label: str, lines: list[str]) -> list[str]:
    return [f"{label + ':' if index == 0 else '':<{len(_INDENT)}}{line}" for index, line in enumerate(lines)]


def _wrapped(*paragraphs: str) -> list[str]:
    return [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, 88, break_long_words=False, break_on_hyphens=False)
    ]


def report(diagnosis: Diagnosis) -> str:
    """The fix comes last, and a command in it gets a line of its own, to be copied."""
    fix = []
    for paragraph in diagnosis.fix.splitlines():
        advice, *command = re.split(
            r"(?<=[a-z]:) (?=envbuilder |pip (?:install|list) )", paragraph, maxsplit=1
        )
        fix += [*_wrapped(advice), *(f"  {line}" for line in command)]
    ranks = [str(rank) for rank in diagnosis.ranks]
    if len(ranks) > _MOST_RANKS:
        ranks[_MOST_RANKS:] = [f"and {len(ranks) - _MOST_RANKS} more"]
    rows = {
        "Blame": [f"{diagnosis.blame} ({diagnosis.kind})"],
        "Cause": _wrapped(diagnosis.cause),
        "Evidence": [f"> {line}" for line in diagnosis.evidence.splitlines()],
        "Where": [diagnosis.where] if diagnosis.where else [],
        "Ranks": _wrapped(", ".join(ranks)),
        "Versions": _wrapped(", ".join(f"{name} {version}" for name, version in diagnosis.versions.items())),
        "Rules": _wrapped(*diagnosis.problems),
        "Set aside": _wrapped(*diagnosis.set_aside),
        "Fix": fix,
    }
    return "\n".join(line for label, lines in rows.items() for line in _row(label, lines))
