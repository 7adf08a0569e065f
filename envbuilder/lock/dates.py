"""The day that a project's unpinned extras are taken from: given with --as-of, or read off its pins."""

import datetime
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement

from envbuilder.matrix.request import exact, name_of
from envbuilder.project.facts import project_facts
from envbuilder.sources.uv_tool import Resolver
from envbuilder.support import process

_FILTERED = re.compile(r"`([\w.-]+)` was filtered by `exclude-newer")
_NAMED = re.compile(r"([\w.-]+)(?:\[\S*\]|\{.*?\})?[<>=!]=?\d|(?:versions of|depends? on) ([\w.-]+)")
_MOST_EXCEPTIONS = 12


@dataclass(frozen=True)
class Dates:
    """In `by_name` and `others`, an empty text is no limit."""

    day: str = ""
    others: str = ""  # for packages that are not in `by_name`
    latest: str = ""  # the first day on which every requirement could be met
    by_name: Mapping[str, str] = field(default_factory=dict)
    pin: str = ""  # the requirement that `day` was read off; empty if it was given
    exceptions: int = 0

    def freeing(self, names: Iterable[str]) -> "Dates":
        return replace(self, by_name={**self.by_name, **dict.fromkeys(names, "")})

    def options(self) -> list[str]:
        if not self.day:
            return []
        words = [f"--exclude-newer={self.others}T23:59:59Z"] if self.others else []
        for name, day in self.by_name.items():
            if day != self.others:
                words.append(f"--exclude-newer-package={name}={f'{day}T23:59:59Z' if day else 'false'}")
        return words

    def loosened(self, output: str) -> "Dates | None":
        """What to try when there is no solution: later days for the packages in the way, then fewer limits."""
        days = {name: self.by_name.get(name, self.others) for name in _FILTERED.findall(output)}
        if any(days.values()) and self.exceptions < _MOST_EXCEPTIONS:
            later = {name: self.latest if "" < day < self.latest else "" for name, day in days.items()}
            return replace(self, by_name={**self.by_name, **later}, exceptions=self.exceptions + 1)
        named = {name_of(name) for pair in _NAMED.findall(output) for name in pair if name}
        if not self.pin or not any(self.by_name.get(name, self.others) for name in named):
            return None
        return replace(self, others="", exceptions=0) if self.others else Dates()


def _released(resolver: Resolver, requirements: Collection[Requirement], resolution: str) -> dict[str, str]:
    """The day of each requirement's highest or lowest release. Empty where the index does not say."""
    texts = [f"{requirement.name}{requirement.specifier}" for requirement in requirements]
    found = resolver.look_up(texts, "--resolution", resolution) if texts else []
    days = {}
    for entry in () if isinstance(found, process.Finished) else found:
        files = [entry.get("sdist", {}), *entry.get("wheels", ())]
        days[entry["name"]] = min(
            (str(f["upload-time"])[:10] for f in files if "upload-time" in f), default=""
        )
    return days


def _with_grace(day: str) -> str:
    grace = datetime.timedelta(project_facts().days_of_grace)
    return day and str(datetime.date.fromisoformat(day) + grace)


def dating_pin(requirements: Collection[Requirement]) -> Requirement | None:
    """The first of the training libraries that is pinned or, failing that, held back."""
    facts = project_facts()
    for names, holds in ((facts.dated_by, exact), (facts.dated_by_limit, _is_capped)):
        for name in names:
            for requirement in requirements:
                if name_of(requirement.name) == name and holds(requirement):
                    return requirement
    return None


def _is_capped(requirement: Requirement) -> bool:
    return any(part.operator in ("<", "<=", "~=", "==") for part in requirement.specifier)


def find_dates(requirements: Collection[Requirement], given: str, today: str, resolver: Resolver) -> Dates:
    """A requirement that no release of the day can meet gets the day of the first that does."""
    pin, facts = None if given else dating_pin(requirements), project_facts()
    if not given and not pin:
        return Dates()
    pinned, first = process.together(
        [
            lambda: _released(resolver, [pin] if pin else [], "highest"),
            lambda: _released(resolver, [r for r in requirements if not r.url], "lowest"),
        ]
    )
    day = given or _with_grace(max(pinned.values(), default=""))
    if not given and not "" < day < today:
        return Dates()
    latest = max([day, *(_with_grace(released) for released in first.values() if released > day)])
    by_name = dict.fromkeys((*facts.dated_by, *facts.dated_with), day)
    by_name |= {name: max(day, floor) for name, floor in facts.dated_in_stack.items()}
    for name, released in first.items():
        if not "" < released <= (day if given or name in by_name else latest):
            by_name[name] = _with_grace(released)
    dates = Dates(day, day if given else latest, latest, by_name, pin=str(pin or ""))
    return dates.freeing((*facts.undated, *(name_of(r.name) for r in requirements if exact(r))))
