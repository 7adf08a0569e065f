"""The kinds of fault, which are data in kinds/, and the search for their phrases.

A table in cases/ is one message of a kind, with a cause and a fix of its own. It is for what the history of names
cannot show, such as a function that returns something else. It has a signature's keys, with `pin` in place of `pins`.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from envbuilder.diagnose.model import Blame
from envbuilder.support.files import read_toml

DATA = Path(__file__).parent
TOPICS = (
    "toolchain",
    "architecture",
    "driver",
    "libraries",
    "packages",
    "resources",
    "distributed",
    "settings",
    "program",
    "exits",
    "checks",
    "frames",
    "harmless",
)
CASE = "case"
WILDCARD = re.compile(r"(\*|\{\w+\})")
_BETWEEN_LITERALS = re.compile(r"[*`]|\{\w+\}")
_REACH = 500  # how far a match may stretch from its longest literal
_NEARBY = 200  # how far from a match an `unless` phrase counts
_TRIES = 400  # the places at which one phrase is tried, from each end of the log


@dataclass(frozen=True, eq=False)
class Signature:
    """One kind of fault: a table of a file in kinds/. In `cause` and `fix`, {name} is filled in from the match."""

    kind: str
    topic: str  # its file, or CASE
    cause: str
    blame: Blame = "unknown"
    fix: str = ""
    fixes: Mapping[str, str] = field(
        default_factory=dict
    )  # better ones, by a phrase of the error or its frame
    role: Literal["cause", "fatal", "echo", "wrapper", "harmless"] = "cause"  # `fatal` needs no exception
    match: Sequence[str] = ()  # phrases, in any case. * is up to 200 characters, and {name} a word or path.
    unless: Sequence[str] = ()  # phrases nearby that cancel a match
    inside: Sequence[str] = ()  # text that the library's frames must have
    through: Sequence[str] = ()  # the same, of any frame
    raised_in: Sequence[str] = ()  # the package that must have raised
    bare: bool = False  # an error with no traceback need not meet those three
    signals: Sequence[int] = ()  # and so the exit codes, that mean this kind
    because: Sequence[str] = ()  # the kinds or topics that explain this one
    hides: Sequence[str] = ()  # for a harmless message: the kinds or topics that it resembles
    package: str = ""  # this kind explains any unknown error inside that package
    broad: bool = False  # of several that match one error, these lose
    last: bool = False  # and these lose to those too
    alone: bool = False  # it counts even as a warning
    change: Sequence[str] = ()  # the log's versions that the `make` command does not keep
    add: Sequence[str] = ()  # packages for that command
    pins: Mapping[str, str] = field(
        default_factory=dict
    )  # what to install, by a phrase of the error. "" is any.
    pip_option: str = "--upgrade"
    obey: bool = False  # install what the log's version checks and conflict reports ask for
    rebuild: bool = False  # install the binary package that failed again, for the installed torch
    remake: bool = True  # false where a new environment would not help

    def fix_for(self, error: str) -> str:
        return next((fix for phrase, fix in self.fixes.items() if phrase.lower() in error.lower()), self.fix)

    def among(self, names: Sequence[str]) -> bool:
        return self.kind in names or self.topic in names


@dataclass(frozen=True)
class Hit:
    """Where a signature matched in one text, and what its placeholders caught."""

    signature: Signature
    start: int
    end: int
    values: dict[str, str]


@cache
def topics() -> dict[str, list[Signature]]:
    """Each file's title, with its signatures."""
    found = {}
    for topic in TOPICS:
        tables = read_toml(DATA / "kinds" / f"{topic}.toml")
        title = tables.pop("title")
        found[title] = [Signature(kind, topic, **table) for kind, table in tables.items()]
    return found


@cache
def signatures() -> dict[str, Signature]:
    return {signature.kind: signature for group in topics().values() for signature in group}


def _case(kind: Signature, pin: str = "", **own: Any) -> Signature:
    shared = {key: getattr(kind, key) for key in ("blame", "role", "because", "change")}
    return Signature(kind.kind, CASE, **{**shared, "pins": {"": pin}, "remake": bool(pin), **own})


@cache
def cases() -> list[Signature]:
    files = map(read_toml, sorted((DATA / "cases").glob("*.toml")))
    return [_case(signatures()[kind], **one) for file in files for kind in file for one in file[kind]]


@cache
def _compiled(phrase: str) -> re.Pattern[str]:
    def translate(part: str) -> str:
        if part == "*":
            return ".{0,200}?"
        if WILDCARD.fullmatch(part):
            return rf"(?P<{part[1:-1]}>[\w.+/@~-]{{1,250}})"
        return re.escape(part).replace("`", "`?")  # a web page takes backticks for markup

    return re.compile("".join(map(translate, WILDCARD.split(phrase))), re.IGNORECASE | re.ASCII)


def folded(text: str) -> bytes:
    """Lower case, with every character keeping its offset."""
    return text.encode("ascii", "replace").lower()


@cache
def _phrases() -> list[tuple[Signature, str, list[bytes]]]:
    """Every phrase, with its literal parts, the longest first."""
    return [
        (signature, phrase, sorted(map(folded, _BETWEEN_LITERALS.split(phrase)), key=len, reverse=True))
        for signature in (*cases(), *signatures().values())
        for phrase in signature.match
    ]


def places(haystack: bytes, needle: bytes) -> Iterator[int]:
    low, high = -1, len(haystack)
    for _ in range(_TRIES):
        if (low := haystack.find(needle, low + 1)) < 0:
            return
        yield low
    for _ in range(_TRIES):
        if (high := haystack.rfind(needle, low + 1, high)) < 0:
            return
        yield high


def search(texts: Sequence[str]) -> list[list[Hit]]:
    """The hits in each text. A phrase is tried only near its longest literal, which keeps this linear."""
    joined = "".join(f" {text} \n" for text in texts)
    lower = folded(joined)
    starts = list(accumulate((len(text) + 3 for text in texts), initial=0))
    hits: list[dict[Signature, Hit]] = [{} for _ in texts]
    for signature, phrase, literals in _phrases():
        if literals[0] not in lower:
            continue
        for place in places(lower, literals[0]):
            index = bisect_right(starts, place) - 1
            first, end = starts[index], starts[index + 1]
            low, high = max(first, place - _REACH), min(end, place + _REACH)
            if signature in hits[index] or any(lower.find(x, low, high) < 0 for x in literals):
                continue
            if not (found := _compiled(phrase).search(joined, low, high)):
                continue
            nearby = lower[max(first, found.start() - _NEARBY) : min(end, found.end() + _NEARBY)]
            if not any(folded(excuse) in nearby for excuse in signature.unless):
                values = {name: value.rstrip(".") for name, value in found.groupdict().items()}
                span = max(found.start() - first - 1, 0), found.end() - first - 1
                hits[index][signature] = Hit(signature, *span, values)
    return [list(found.values()) for found in hits]
