"""Keep what a pinned release requires from coming in today's release.

pip replaces a dependency that is too old with its newest release, whatever the other installed packages require. A
transformers 4 then refuses the huggingface-hub beside it, and nothing trains.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import history, modules, needs
from envbuilder.diagnose.signatures import signatures

STANDALONE = Path(__file__).with_name("standalone.txt")  # scripts/standalone_packages.py writes it
# Most of an environment is built on these.
FOUNDATIONS = ("torch", "transformers", "huggingface-hub", "numpy", "protobuf")
_RAISED_BY_OTHERS = ("transformers", "datasets", "huggingface-hub", "numpy", "pyarrow")
# Where the second is installed, the first refuses to run with one below the floor of its extras.
_CHECKED = {"diffusers": "peft", "transformers": "accelerate"}
_LONG_MET = 36  # months. No environment lacks a floor that is so much older than the release that states it.


def _under(number: int) -> str:
    """An expression for the numbers below one of two digits at most."""
    tens, units = divmod(number, 10)
    last = f"{tens or ''}[0-{units - 1}]"
    return f"([0-{tens - 1}]?.{f'|{last}' * bool(units)})" if tens else last


@dataclass(frozen=True)
class Hold:
    """A limit for a package that counts only if the installed release is below a minor one, so that none is lowered."""

    package: str
    below: Version
    limit: str

    @property
    def sed_step(self) -> str:
        major, minor = self.below.major, self.below.minor
        ways = [_under(major)] * bool(major) + [rf"{major}\.{_under(minor)}"] * bool(minor)
        below = f"({'|'.join(ways)})" if ways[1:] else ways[0]
        return rf"s/^{self.package.replace('-', '.')}=={below}\..*/{self.limit}/p"


def has_floor(pin: Requirement) -> bool:
    return any(clause.operator[0] in ">=~" for clause in pin.specifier)


def past_a_major(pin: Requirement) -> bool:
    """Whether it leaves out every release before 1.0."""
    return all(Version(one).major for one in pin.specifier.filter(history.versions(pin.name)))


def _breaks(package: str) -> Iterator[int]:
    """The indices of the releases that earlier programs do not survive."""
    also = history.BREAKS_ONLY_AT.get(history.library_of(package) or "")
    for index, (before, version) in enumerate(pairwise(history.versions(package)), 1):
        if version == also or Version(version).major != Version(before).major:
            yield index


def _hold(taken: tuple[str, int], wanted: Requirement) -> Hold | None:
    name, library, releases = (
        wanted.name,
        history.library_of(wanted.name) or "",
        history.versions(wanted.name),
    )
    within, then = (
        [n for n, version in enumerate(releases) if version in wanted.specifier],
        history.month(*taken),
    )
    if not within or not within[0] or history.month(library, within[0]) < then - _LONG_MET:
        return None
    if name == _CHECKED.get(taken[0]):
        last = max((n for n in within if history.month(library, n) <= then), default=within[0])
        floor = Version(releases[within[0]])
        return Hold(name, Version(f"{floor.major}.{floor.minor}"), f"{wanted},<={releases[last]}")
    # The first break above the floor, below which the release can be imported.
    usable = (
        n for n in _breaks(name) if n - 1 in within and not needs.unmet(taken[0], library, taken[1], n - 1)
    )
    if not (first := next(usable, None)) or first not in within:
        return None
    ceiling = Version(releases[first])
    spelled = str(ceiling.major or f"0.{ceiling.minor}")
    return Hold(name, Version(spelled), f"{name}<{spelled}")


def for_a_raise(pins: Iterable[Requirement]) -> list[Hold]:
    """For each library that the pinned releases may need newer."""
    found = []
    for taken in filter(None, (needs.newest(pin) for pin in pins if has_floor(pin))):
        wanted = [
            one for one in history.requirements(*taken, of_extras=False) if one.name in _RAISED_BY_OTHERS
        ]
        wanted += [one for one in history.requirements(*taken) if one.name == _CHECKED.get(taken[0])]
        found += [hold for one in wanted if (hold := _hold(taken, one))]
    return list(
        {one.package: one for one in sorted(found, key=lambda one: (one.package, one.below))}.values()
    )


def _brings_none(pin: Requirement) -> bool:
    """Whether pip can move none of the foundations for it. Every environment has the rest of the stack."""
    if pin.extras or pin.name in ("deepspeed", "pyarrow") or modules.in_group(pin.name, "compiled"):
        return False
    return pin.name in STANDALONE.read_text().split() or modules.in_group(pin.name, "stack")


def for_a_search(pins: Mapping[str, Requirement], *, adding: bool) -> list[str]:
    """What must not be raised while pip looks for the newest release that suits it. A known floor may need them."""
    if all(map(_brings_none, pins.values())):
        return []
    signs = {name: {clause.operator[0] for clause in one.specifier} for name, one in pins.items()}
    unknown = [name for name in pins if signs[name] <= {">"} and not history.library_of(name)]
    if not adding and not unknown and any(signs.values()):
        return []
    floored = any(has_floor(one) for name, one in pins.items() if name not in unknown)
    return [name for name in (("torch",) if floored else FOUNDATIONS) if name not in pins]


def constraints(held: list[str]) -> str:
    """A script for sed that turns pip's list into constraints. Any but torch may go down, as a package may demand."""
    others = "|".join(name.replace("-", ".") for name in held if name != "torch")
    steps = ["/^torch==/p"] * ("torch" in held) + [rf"s/^({others})==([^+]*).*/\1<=\2/p"] * bool(others)
    # Later ones need numpy 2, and do not tell pip.
    pyarrow = signatures()["numpy-major"].pins["pyarrow requires"]
    return "; ".join([*steps, rf"s/^numpy.=1\..*/{pyarrow}/p"])
