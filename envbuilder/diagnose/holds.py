"""Keep what a pinned release requires from coming in today's release.

pip replaces a dependency that is too old with its newest release, whatever the other installed packages require. A
transformers 4 then refuses the huggingface-hub beside it, and nothing trains.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import history, needs

# Most of an environment is built on these.
FOUNDATIONS = ("torch", "transformers", "huggingface-hub", "numpy")
_RAISED_BY_OTHERS = ("transformers", "datasets", "huggingface-hub", "numpy")
_LONG_MET = 36  # months. No environment lacks a floor that is so much older than the release that states it.


def has_floor(pin: Requirement) -> bool:
    return any(clause.operator[0] in ">=~" for clause in pin.specifier)


def past_a_major(pin: Requirement) -> bool:
    """Whether it leaves out the whole of the library's first major release."""
    return all(Version(one).major for one in pin.specifier.filter(history.versions(pin.name)))


def breaks(package: str) -> Iterator[int]:
    """The indices of the releases that earlier programs do not survive."""
    also = history.BREAKS_ONLY_AT.get(history.library_of(package) or "")
    for index, (before, version) in enumerate(pairwise(history.versions(package)), 1):
        if version == also or Version(version).major != Version(before).major:
            yield index


def _ceiling(taken: tuple[str, int], wanted: Requirement) -> Version | None:
    """The first break above the requirement's floor, below which the release can be imported."""
    library, releases = history.library_of(wanted.name) or "", history.versions(wanted.name)
    within = [n for n, version in enumerate(releases) if version in wanted.specifier]
    if not within or not within[0] or history.month(library, within[0]) < history.month(*taken) - _LONG_MET:
        return None
    usable = (
        n
        for n in breaks(wanted.name)
        if n - 1 in within and not needs.unmet(taken[0], library, taken[1], n - 1)
    )
    first = next(usable, None)
    return Version(releases[first]) if first in within and first else None


def ceilings(pins: Iterable[Requirement]) -> dict[str, Version]:
    """For each dependency that pip may have to raise, the release before which one that is below it should stay."""
    found: dict[str, Version] = {}
    for taken in filter(None, (needs.newest(pin) for pin in pins if has_floor(pin))):
        for wanted in history.requirements(*taken, of_extras=False):
            if wanted.name in _RAISED_BY_OTHERS and (ceiling := _ceiling(taken, wanted)):
                found[wanted.name] = max(ceiling, found.get(wanted.name, ceiling))
    return found


def spelled(package: str, ceiling: Version) -> str:
    return f"{package}<{ceiling.major}" + (f".{ceiling.minor}" if not ceiling.major else "")


def sed_step(package: str, ceiling: Version) -> str:
    """It prints the limit only for an installed release below it, so that none is lowered."""
    tens, units = divmod(ceiling.minor, 10)
    majors = f"[0-{ceiling.major - 1}]" if ceiling.major > 1 else "0"
    below = majors if ceiling.major else rf"0\.([0-{tens - 1}]?.|{tens}[0-{units - 1}])"
    return rf"s/^{package.replace('-', '.')}=={below}\..*/{spelled(package, ceiling)}/p"


def for_installed(limits: Mapping[str, Version], installed: Mapping[str, Version]) -> list[str]:
    return [
        spelled(name, ceiling) for name, ceiling in limits.items() if installed.get(name, ceiling) < ceiling
    ]
