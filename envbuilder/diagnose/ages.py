"""Tell a library's release from a traceback: few releases have a given line of source at a given number."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from packaging.requirements import Requirement

from envbuilder.diagnose import listings
from envbuilder.diagnose.entries import Frame, LogEntry
from envbuilder.diagnose.listings import Release
from envbuilder.diagnose.modules import distribution

Ages = Mapping[str, list[Release]]  # for each library, the releases that it may be, the oldest first
_PREFIXED = re.compile(r"^\S+\s\s+| \d+$")  # its own prefix, and the next line's number
_MOST_LINES = 8  # of one library
_VAGUE = 4  # months between the first and the last of the releases that it may be


def module_of(frame: Frame) -> str:
    """Its file, from the top of its package."""
    return f"/{frame.path}".rpartition(f"/{frame.package}/")[2]


def _function(frame: Frame) -> str:
    """Empty for a lambda or a comprehension."""
    return (
        frame.function.rpartition(".")[2] if frame.function == "<module>" or "<" not in frame.function else ""
    )


def _quoted(frame: Frame) -> dict[int, list[int]]:
    """Where each release has the line that a frame quotes."""
    sources = (frame.source, _PREFIXED.sub("", frame.source)) if frame.source else ()
    found = (listings.numbers(str(frame.package), module_of(frame), _function(frame), one) for one in sources)
    return next(filter(None, found), {})


def _agreed(frames: Collection[Frame]) -> set[int]:
    """A log may drop, cut or wrap the source. The function is then left to go by, and one alone is too little."""
    quoted = [_quoted(frame) for frame in frames]
    fitting = [
        {release for release, places in numbers.items() if str(frame.line) in map(str, places)}
        for frame, exact in zip(frames, quoted, strict=True)
        if (numbers := exact or listings.numbers(str(frame.package), module_of(frame), _function(frame), ""))
    ]
    return set.intersection(*fitting) if any(quoted) or len(fitting) > 1 else set()


def read(entries: Iterable[LogEntry]) -> Ages:
    """A library is left out if its lines contradict each other, as those of two environments or of a clone do."""
    witnesses: defaultdict[str, dict[tuple[str, str], Frame]] = defaultdict(dict)
    for frame in (frame for entry in entries for frame in reversed(entry.frames)):
        library = frame.package or ""
        if frame.line and listings.has(library, module_of(frame)) and len(witnesses[library]) < _MOST_LINES:
            witnesses[library][frame.path, frame.line] = frame
    return {
        library: [listings.releases(library)[index] for index in sorted(agreed)]
        for library, frames in witnesses.items()
        if (agreed := _agreed(frames.values()))
    }


def sure(ages: Ages) -> dict[str, Release]:
    """The newest that each may be, where they are all of about one time."""
    return {name: found[-1] for name, found in ages.items() if found[-1].month - found[0].month <= _VAGUE}


def versions(ages: Ages) -> dict[str, str]:
    """By package, as much of its version as is certain, if that is at least the minor."""
    return {
        str(distribution(library)): str(found[0].version) if len(found) == 1 else ".".join(map(str, minor))
        for library, found in ages.items()
        if (minor := found[0].version.release[:2]) == found[-1].version.release[:2]
    }


def within(ages: Ages, pin: Requirement) -> bool:
    """Whether the release that ran surely meets a requirement."""
    found = next((found for library, found in ages.items() if distribution(library) == pin.name), [])
    return bool(found) and all(one.version in pin.specifier for one in found)


def before_its_line(frame: Frame) -> str | None:
    """A requirement for the releases before a library's function got the line that a frame quotes."""
    library = frame.package or ""
    having = listings.has(library, module_of(frame)) and _quoted(frame)
    if not having or not min(having):
        return None
    return f"{distribution(library)}<{listings.releases(library)[min(having)].version}"
