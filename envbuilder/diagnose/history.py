"""Which releases of a library have a name. scripts/name_history.py writes the data from their wheels.

Each library has one file of lines. The first lists the releases that were read, as VERSION@MONTH@PYTHON, where PYTHON
is the minor number of the oldest Python 3 that the release accepts. Each other line is a key and the runs of releases
that have it, as FIRST-END indices. Away from a library's top, a key that lasts as long as its owner is left out.

    transformers.trainer.NAME    a module, or a name in one
    :Trainer.train(resume        a class or function, a member, or an argument
    :Linear.forward(!input       an argument that is required
    :PreTrainedModel.dtype=      a member that a model's methods set
    :*.forward(cache_position    an argument in any class
    >torch._six                  a name of another library that this one uses
    !huggingface_hub.HfFolder    one without which it cannot be imported
    ?trl.DDPOTrainer:diffusers   a name that is there only where that package is installed
    %tokenizer:processing_class  a name that it calls deprecated, and the one to use
    =accelerate>=0.26.0          a requirement
    ~torch>=2.2                  one of an extra
"""

import lzma
import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envbuilder.diagnose.modules import distribution, groups

FOLDER = Path(__file__).with_name("releases")
# Moving one of these moves gigabytes, so the other side gives way.
FOLLOW_TORCH = ("torch", "triton", "torchvision", "torchaudio", "torchtext")
_OLDEST_IN_USE = 2021
_NEW_MAJOR = 18  # months
# How far past a name's arrival an upgrade may go, so that the rest of the environment still fits.
_MONTHS_AHEAD = 3
# Programs copy and patch their insides, which each minor changes.
_ONE_MINOR = ("transformers", "diffusers", "megatron", "sglang", "trl")
# Every other library wants a newer one of these, and takes it, save across this release or a major one.
BREAKS_ONLY_AT = {"huggingface_hub": "0.26.0"}


@dataclass(frozen=True)
class Span:
    """The releases that have a name."""

    library: str
    key: str
    runs: tuple[tuple[int, int], ...]

    @property
    def package(self) -> str:
        return distribution(self.library) or self.library

    @property
    def _releases(self) -> list[tuple[str, int]]:
        return _load(self.library)[0]

    @property
    def run(self) -> tuple[int, int]:
        """The longest: a name that came back years later is seldom the one that a program means."""
        return max(self.runs, key=lambda run: run[1] - run[0])

    def _version(self, index: int) -> str:
        return self._releases[index][0]

    def _below(self, index: int) -> str:
        """The releases before this one. Those between two that were read are not known to be good."""
        last, after = self._version(index - 1), self._version(index)
        minor = after.split(".")[:2]
        return f"<={last}" if last.split(".")[:2] == minor else f"<{'.'.join(minor)}.0"

    @property
    def indices(self) -> set[int]:
        return {index for run in self.runs for index in range(*run)}

    def at(self, month: int) -> "Span | None":
        """Only the run that had begun by then."""
        begun = [run for run in self.runs if self._releases[run[0]][1] <= month]
        return Span(self.library, self.key, (begun[-1],)) if begun else None

    @property
    def first(self) -> str:
        return self._version(self.run[0])

    def includes(self, version: str | None) -> bool:
        """Whether a release surely has it."""
        ranges = (f">={self._version(start)},<={self._version(end - 1)}" for start, end in self.runs)
        return version is not None and any(SpecifierSet(within).contains(version) for within in ranges)

    @property
    def since(self) -> str | None:
        """The release that brought it, unless its module or class came with it."""
        owner = find(self.library, self.key.rpartition("(" if "(" in self.key else ".")[0])
        return self.first if self.run[0] > (owner.runs[0][0] if owner else 0) else None

    @property
    def gone(self) -> str | None:
        end = self.run[1]
        return self._version(end) if end < len(self._releases) else None

    @property
    def everywhere(self) -> bool:
        """Whether every release that anyone runs has it. Then no pin would bring it."""
        start = self.run[0]
        return not self.gone and (not start or self._releases[start][1] <= 12 * _OLDEST_IN_USE)

    @property
    def lately_gone(self) -> bool:
        return bool(self.gone) and self._releases[self.run[1]][1] > self._releases[-1][1] - _NEW_MAJOR

    def outlasts(self, python: str | None) -> bool:
        """Whether it was always there, and went only after the libraries had left this Python behind."""
        if not self.gone or self.since or not python or not python.startswith("3."):
            return False
        left = 12 * (2017 + int(python.split(".")[1])) + 10  # a year after that Python's end of life
        return self._releases[self.run[1]][1] > left

    @property
    def _first_of_newest_major(self) -> int:
        majors = [version.partition(".")[0] for version, _ in self._releases]
        first = majors.index(majors[-1])
        return first if self._releases[first][1] > self._releases[-1][1] - _NEW_MAJOR else 0

    @property
    def _short_lived_major(self) -> int:
        """The first release of the major in which the name went, if it went at once."""
        majors = [version.partition(".")[0] for version, _ in self._releases]
        first = majors.index(majors[self.run[1]])
        return first if self._releases[self.run[1]][1] - self._releases[first][1] <= 1 else 0

    def having(self, *, one_minor: bool = False) -> str:
        """A requirement for the nearest releases that have it."""
        start, end = self.run
        if not self.gone:
            major, month = self._version(start).partition(".")[0], self._releases[start][1]
            for index in range(start + 1, end):
                version, date = self._releases[index]
                far = one_minor or self.library in _ONE_MINOR or date > month + _MONTHS_AHEAD
                late = far and ("=" not in self._below(index) or date > month + 2 * _MONTHS_AHEAD)
                if self.library in BREAKS_ONLY_AT:
                    late = version == BREAKS_ONLY_AT[self.library]
                if late or version.partition(".")[0] != major:
                    end = index
                    break
        elif self.since and (newest := self._first_of_newest_major) in range(start + 1, end):
            end = newest  # the name is missing from an older environment too, which a new major release would upset
        if self.gone and (short := self._short_lived_major) in range(start + 1, end):
            end = short  # what a major release keeps for its first weeks is a stand-in, or a file left by mistake
        # The index may have lost the first releases of such a library, and the installed one may be among them.
        young = not start and self.library in groups()["fast_moving"]
        bounds = [f">={self._version(start)}"] if self.since or not self.gone or young else []
        return self.package + ",".join(bounds + ([self._below(end)] if end < len(self._releases) else []))

    def until(self) -> str:
        """A requirement for the releases before it went."""
        return self.package + self._below(self.run[1])

    def before(self) -> str | None:
        """A requirement for the releases before it came."""
        return self.package + self._below(self.runs[0][0]) if self.runs[0][0] else None

    def after(self) -> str | None:
        """A requirement for the first releases after it went."""
        rest = (self.runs[-1][1], len(self._releases))
        return Span(self.library, "", (rest,)).having() if rest[0] < rest[1] else None


@dataclass(frozen=True)
class Clash:
    """Two releases that do not fit, as the history of a name shows them."""

    kind: str
    cause: str
    advice: str
    pins: tuple[str, ...]
    in_place: bool = True  # false where the pins would upset the environment that the user has
    missing: tuple[Span, str] | None = None  # the name and who wanted it, where either side could move


@cache
def libraries() -> tuple[str, ...]:
    """The smallest first."""
    return tuple(path.stem for path in sorted(FOLDER.glob("*.xz"), key=lambda path: path.stat().st_size))


@cache
def _load(library: str) -> tuple[list[tuple[str, int]], str]:
    text = lzma.decompress((FOLDER / f"{library}.xz").read_bytes()).decode()
    listed = re.findall(r"([^\s@]+)@(\d+)-(\d+)", text[: text.index("\n")])
    return [(version, 12 * int(year) + int(month)) for version, year, month in listed], text


@lru_cache(256)
def matching(library: str, pattern: str) -> list[Span]:
    """The spans of every key that is this regular expression."""
    lines = re.findall(rf"\n({pattern}) (.*)", _load(library)[1]) if library in libraries() else []
    return [
        Span(library, key, tuple((int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", runs)))
        for key, runs in lines
    ]


@lru_cache(4096)
def find(library: str, key: str) -> Span | None:
    return next(iter(matching(library, re.escape(key))), None)


def month(library: str, index: int) -> int:
    """When a release came out, in months since the year 0."""
    return _load(library)[0][index][1]


@cache
def index(library: str, version: Version) -> int:
    """The release that was read in place of this one: the next patch of its minor, or else the one before."""
    read = [Version(one) for one, _ in _load(library)[0]]
    after = bisect_left(read, version)
    same_minor = after < len(read) and read[after].release[:2] == version.release[:2]
    return after if same_minor else max(after - 1, 0)


@lru_cache(256)
def requirements(library: str, index: int, *, of_extras: bool = True) -> list[Requirement]:
    """A release's limits on the other libraries."""
    rows = matching(library, r"[=~]\S+" if of_extras else r"=\S+")
    return [Requirement(row.key[1:]) for row in rows if index in row.indices]


def python_floor(library: str, index: int) -> int:
    """The minor number of the oldest Python 3 that a release accepts."""
    text = _load(library)[1]
    return int(text[: text.index("\n")].split()[index].rpartition("@")[2])


def library_of(package: str) -> str | None:
    return next((library for library in libraries() if distribution(library) == package), None)


def versions(package: str) -> list[str]:
    """The releases that were read, the oldest first."""
    return [version for version, _ in _load(library)[0]] if (library := library_of(package)) else []


def oldest_python(requirement: Requirement) -> int:
    """The minor number of the oldest Python 3 that some release within it accepts."""
    library = library_of(requirement.name)
    within = (n for n, one in enumerate(versions(requirement.name)) if requirement.specifier.contains(one))
    return min((python_floor(library, n) for n in within), default=0) if library else 0


def met_by_any(requirement: Requirement, python: str) -> bool:
    """Whether a ceiling excludes only releases that this Python cannot have."""
    library = library_of(requirement.name)
    outside = [n for n, one in enumerate(versions(requirement.name)) if one not in requirement.specifier]
    minor = int(python.partition(".")[2] or 99)
    return bool(library and outside and all(python_floor(library, n) > minor for n in outside))


def capped(requirement: Requirement) -> Requirement:
    """A floor alone would let pip take today's release, which seldom fits an older environment."""
    library = library_of(requirement.name)
    if not library or {clause.operator[0] for clause in requirement.specifier} != {">"}:
        return requirement
    releases = versions(requirement.name)
    if not (allowed := list(requirement.specifier.filter(releases))):
        return requirement
    nearest = Requirement(Span(library, "", ((releases.index(allowed[0]), len(releases)),)).having())
    return Requirement(
        ",".join([str(requirement), *(str(c) for c in nearest.specifier if c.operator != ">=")])
    )
