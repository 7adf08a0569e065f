"""What one library's release needs of another's, only to be imported. pip is seldom told."""

import re
from collections.abc import Collection, Iterable
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from envbuilder.diagnose import ages, frames, history
from envbuilder.diagnose.entries import LogEntry
from envbuilder.diagnose.history import Span
from envbuilder.diagnose.modules import distribution

# A name that leaves their source is gone. Others, such as scipy, keep many behind a module's __getattr__.
_PLAINLY_READ = (
    "accelerate",
    "datasets",
    "diffusers",
    "huggingface_hub",
    "numba",
    "torchmetrics",
    "transformers",
)
_MONTHS_TO_FOLLOW = 1
_LONG_AFTER = 24  # months
_COMMON_TORCH = Version("1.13")
_WITH_AN_OLD_TORCH = ("3.6", "3.7")  # these Pythons have none after that
_COMPILED_FOR_NUMPY = (
    "matplotlib",
    "pandas",
    "pyarrow",
    "scipy",
    "skimage",
    "sklearn",
    "torch",
    "torchvision",
)
_READY_FOR_NUMPY_2 = 12 * 2024 + 4  # the month in which each of those first built against it
_NEED_A_WHEEL = (
    *_COMPILED_FOR_NUMPY,
    "numba",
    "numpy",
    "tokenizers",
    "transformers",
)  # the last through tokenizers
_ONE_WHEEL_FOR_ALL = 12 * 2024 + 12  # from then, transformers takes a tokenizers of the stable ABI
_OF_THE_SAME_MONTH = {"torchtune": "torchao"}  # it follows that closely, and does not require it
_PINNED_TOGETHER = ("transformers", "accelerate")
_BUILT_ON = {"transformers": ("peft", "trl"), "accelerate": ("peft",)}
FOLLOWERS = ("peft", "trl", "sentence_transformers")  # these give way to a pin of what they are built on
_BEFORE_A_MAJOR = 6  # months. A trl that is older was never tried with it.


def _needed(library: str, releases: Collection[int], of: str) -> list[Span]:
    """The names that all of these releases need, each as it was at their time."""
    month = history.month(library, max(releases))
    needs = (
        one.key[1:] for one in history.matching(library, rf"!{of}\.\S+") if one.indices.issuperset(releases)
    )
    spans = (history.find(key.partition(".")[0], key) for key in needs)
    return [then for span in spans if span and (then := span.at(month))]


def of_the_asker(entry: LogEntry, span: Span) -> list[Span]:
    """The other names that a failed import's library needs from the same place. The traceback tells its release."""
    frame = next(reversed(frames.callers(entry)), None)
    asker = frame and frame.package
    if not frame or not asker or not (use := history.find(asker, f">{span.key}")):
        return []
    dated = {history.index(asker, one.version) for one in ages.read([entry]).get(asker, ())}
    return _needed(asker, (dated & use.indices) or use.indices, span.library)


def older_than(use: Span, span: Span) -> str | None:
    """A requirement for the asker's releases that need nothing as new as a name that the environment lacks."""
    came = history.month(span.library, span.runs[0][0])
    firsts = [use]
    for need in history.matching(use.library, rf"!(?:{'|'.join(_PINNED_TOGETHER)})\.\S+"):
        name = history.find(library := need.key[1:].partition(".")[0], need.key[1:])
        firsts += [need] if name and history.month(library, name.runs[0][0]) >= came else []
    return min(firsts, key=lambda one: one.runs[0][0]).before()


def adapted(use: Span, span: Span) -> str | None:
    """A requirement for the asker's first releases that do without a dropped name.

    One that still names it long after it went has kept it as a fallback, and coped soon after.
    """
    went, last = history.month(span.library, span.run[1]), use.runs[-1][1]
    soon = next((n for n in range(last) if history.month(use.library, n) > went + _MONTHS_TO_FOLLOW), last)
    lingers = not use.gone or history.month(use.library, last) > went + _LONG_AFTER
    need = history.find(use.library, f"!{span.key}")
    if use.gone and lingers and not (need and need.runs[-1][1] > soon):
        return Span(use.library, "", ((use.runs[0][0], soon),)).after()
    return use.after()


def newest(pin: Requirement) -> tuple[str, int] | None:
    """The library, and the release that pip will take."""
    allowed = [n for n, version in enumerate(history.versions(pin.name)) if pin.specifier.contains(version)]
    return (library, allowed[-1]) if allowed and (library := history.library_of(pin.name)) else None


def _outlived(library: str, span: Span) -> bool:
    """Whether later releases went on importing it. Then it is still there, by a way that the source does not show."""
    need = history.find(library, f"!{span.key}")
    went = history.month(span.library, span.runs[0][1])
    return bool(need and history.month(library, max(need.indices)) > went + _MONTHS_TO_FOLLOW)


@cache
def _workable(library: str, release: int, of: str) -> frozenset[int]:
    """The releases of the other that have all that this one imports from it."""
    every = frozenset(range(len(history.versions(distribution(of) or of))))
    for span in _needed(library, [release], of):
        start, end = span.runs[0]
        lasts = of not in _PLAINLY_READ or not span.gone or _outlived(library, span)
        every &= frozenset(range(start, max(every, default=0) + 1 if lasts else end))
    return every


def unmet(library: str, of: str, release: int, other: int) -> bool:
    """Whether a library's release would fail to import beside that release of the other."""
    workable = _workable(library, release, of)
    return bool(workable) and other not in workable


def newest_python(pin: Requirement) -> int | None:
    """The minor number of the last Python 3 that was out when the pinned release was, if that needs a wheel."""
    taken = newest(pin)
    if not taken or taken[0] not in _NEED_A_WHEEL or taken[1] == len(history.versions(pin.name)) - 1:
        return None
    if taken[0] in ("tokenizers", "transformers") and history.month(*taken) >= _ONE_WHEEL_FOR_ALL:
        return None
    return (history.month(*taken) - 10) // 12 - 2011  # Python 3.N came out in October of 2011 + N


def _of_torch(pin: Requirement) -> list[Specifier]:
    taken = newest(pin)
    wanted = history.requirements(*taken, of_extras=False) if taken else []
    return [clause for one in wanted if one.name == "torch" for clause in one.specifier]


def own_torch(pins: Iterable[Requirement]) -> str | None:
    """The one release of torch that a pinned release takes. pip would move torch there, and leave torchvision."""
    exact = (one.version for pin in pins if pin.specifier for one in _of_torch(pin) if one.operator == "==")
    return next((version for version in exact if "*" not in version), None)


def torch_floor(pin: Requirement, python: str) -> Version | None:
    """The oldest torch that pip would leave in place for the pinned release, unless that is any in common use."""
    clauses = [clause for clause in _of_torch(pin) if clause.operator in (">=", ">", "~=", "==")]
    floor = max((Version(clause.version.removesuffix(".*")) for clause in clauses), default=None)
    return floor if floor and (floor > _COMMON_TORCH or python in _WITH_AN_OLD_TORCH) else None


def ceilings(pin: Requirement) -> list[Requirement]:
    """Limits on the libraries that have since dropped a name which the pinned release imports, or its ABI."""
    if not (taken := newest(pin)):
        return []
    library, release = taken
    needed = _needed(library, [release], f"(?:{'|'.join(_PLAINLY_READ)})")
    limits = [Requirement(span.until()) for span in needed if span.gone and not _outlived(library, span)]
    if library in _COMPILED_FOR_NUMPY and history.month(library, release) < _READY_FOR_NUMPY_2:
        limits.append(Requirement("numpy<2"))
    if twin := _OF_THE_SAME_MONTH.get(library):
        then = history.month(library, release)
        releases = [one for n, one in enumerate(history.versions(twin)) if history.month(twin, n) <= then]
        limits += [Requirement(f"{twin}=={one}") for one in releases[-1:]]
    return limits


def of_a_trainer(pin: Requirement, words: str) -> list[Requirement]:
    """Limits on transformers for a pinned trl, whose trainers override methods that have since gained arguments."""
    if pin.name != "trl" or not (taken := newest(pin)):
        return []
    release, limits = taken[1], list[str | None]()
    for kind in set(re.findall(r"\b([A-Z]{3,4})(?:Trainer|Config)\b", words)):
        for later in history.matching("trl", rf":{kind}Trainer\.(?!__)\w+\(\w+"):
            method = history.find("trl", later.key.partition("(")[0])
            passed = history.find("transformers", later.key.replace(kind, "", 1))
            if (
                method
                and release in method.indices
                and release < later.runs[0][0]
                and passed
                and passed.since
            ):
                limits.append(passed.before())
    versions = history.versions("transformers")
    major = versions[-1].partition(".")[0]
    first = next(n for n, one in enumerate(versions) if one.startswith(f"{major}."))
    if history.month("trl", release) < history.month("transformers", first) - _BEFORE_A_MAJOR:
        limits.append(f"transformers<{major}.0.0")
    return [Requirement(one) for one in limits if one]


def dependents(pin: Requirement) -> list[Requirement]:
    """Limits on the libraries whose later releases import a name that the pinned release has yet to get."""
    if not (taken := newest(pin)):
        return []
    library, release = taken
    limits = []
    for other in _BUILT_ON.get(library, ()):
        needs = history.matching(other, rf"!{library}\.\S+")
        early = [
            one for one in needs if (span := history.find(library, one.key[1:])) and span.runs[0][0] > release
        ]
        if early and (before := min(early, key=lambda one: one.runs).before()):
            limits.append(Requirement(before))
    return limits


def left_behind(pin: Requirement) -> list[Requirement]:
    """Floors for the libraries whose earlier releases import a name that the pinned release has dropped."""
    if not (taken := newest(pin)):
        return []
    library, release = taken
    return [
        Requirement(f"{other}>={need.gone}")
        for other in _BUILT_ON.get(library, ())
        for need in history.matching(other, rf"!{library}\.\S+")
        if need.gone and (span := history.find(library, need.key[1:])) and span.runs[-1][1] <= release
    ]
