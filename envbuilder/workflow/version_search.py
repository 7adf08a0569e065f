"""Search for versions of some packages that pass a test. It neither solves nor installs: it is given both.

Each failure names its suspects. The likeliest of each is taken 1, 2, 4, 8... release series back, until all
pass. Then each is brought forward again, by halves, as far as it still passes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import Generic, TypeVar

from packaging.version import Version

T = TypeVar("T")
Versions = Mapping[str, Version]
_STEPS = (1, 2, 4, 8, 16, 32, 48)
_TURN = 4  # how many versions of one suspect are tried before the next suspect has its turn


@dataclass(frozen=True)
class Fault:
    check: str
    suspects: tuple[str, ...]  # the likeliest first; only packages that may move
    raising: tuple[str, ...] = ()  # those whose code was running. The others may as well be too old.
    guesses: tuple[str, ...] = ()  # those that the error does not point at: they wait a turn longer


@dataclass
class VersionSearch(Generic[T]):
    first: T
    versions: Callable[[T], Versions]
    before: Callable[[str, Version | None], Version | None]  # the newest release below a version, or of all
    solve: Callable[[Versions], T | None]  # `first`, with these packages as near these versions as they go
    test: Callable[[T], Sequence[Fault]]
    limit: int  # on the calls of `test`
    tries: int = 0
    _known: dict[frozenset[tuple[str, Version]], Sequence[Fault]] = field(default_factory=dict)
    _queues: dict[str, Iterator[Version]] = field(default_factory=dict)
    _offered: set[tuple[str, Version | None]] = field(default_factory=set)

    def run(self, faults: Sequence[Fault]) -> T | None:
        """`faults` are those of `first`. None if nothing that was tried passed."""
        self._known[frozenset(self.versions(self.first).items())] = faults
        held: dict[str, Version] = {}
        turns: Counter[str] = Counter()
        while self.tries < self.limit:
            moves: dict[str, Version] = {}
            cleared: set[str] = set()
            for fault in faults:
                for name in sorted(
                    fault.suspects, key=lambda name: turns[name] // _TURN + (name in fault.guesses)
                ):
                    if version := moves.get(name) or self._next(name, fault):
                        moves[name] = version
                        # Those before it were moved, and are blamed all the same.
                        cleared.update(fault.suspects[: fault.suspects.index(name)])
                        break
            if not moves:
                return None
            wanted = {name: version for name, version in held.items() if name not in cleared} | moves
            before = self.tries
            if outcome := self._attempt(wanted):
                held, (found, faults) = wanted, outcome
                if not faults:
                    return self._bring_forward(held, found)
            turns.update(moves.keys() if self.tries > before else ())
        return None

    def _attempt(self, held: Versions) -> tuple[T, Sequence[Fault]] | None:
        start = self.versions(self.first)
        found = (
            self.first if all(start[name] == version for name, version in held.items()) else self.solve(held)
        )
        if found is None:
            return None
        key = frozenset(self.versions(found).items())
        if key not in self._known:
            self.tries += 1
            self._known[key] = self.test(found)
        return found, self._known[key]

    def _series_below(self, name: str, version: Version | None) -> Iterator[Version]:
        """The release before this one, then the last of each older minor version. Each costs a look-up."""
        while version := self.before(name, version):
            yield version
            version = Version(f"{version.epoch}!{version.major}.{version.minor}")

    def _candidates(self, name: str, fault: Fault) -> Iterator[Version]:
        """By growing steps first, then those in between."""
        start = self.versions(self.first)[name]
        newer = takewhile(lambda one: one > start, self._series_below(name, None))
        newest = list(islice(newer, 1))
        if name not in fault.raising and newest:
            rest = list(newer)
            yield from (*newest, *rest[len(rest) // 2 :][:1])
            newer = takewhile(bool, rest)
        for step in _STEPS:
            older = list(islice(self._series_below(name, start), step))
            yield from older[-1:]
        yield from chain(newest, older, newer)

    def _next(self, name: str, fault: Fault) -> Version | None:
        queue = self._queues.setdefault(name, self._candidates(name, fault))
        version = next((one for one in queue if (name, one) not in self._offered), None)
        self._offered.add((name, version))
        return version

    def _bring_forward(self, held: dict[str, Version], best: T) -> T:
        for name in list(held):
            start = self.versions(self.first)[name]
            now = self.versions(best).get(name, start)
            between = list(takewhile(now.__lt__, chain([start], self._series_below(name, start))))[::-1]
            guess = (
                len(between) - 1 if len(held) > 1 else len(between) // 2
            )  # another may have been the cause
            while between and self.tries < self.limit:
                outcome = self._attempt(held | {name: between[guess]})
                if outcome and not outcome[1]:
                    held[name], best, between = between[guess], outcome[0], between[guess + 1 :]
                else:
                    between = between[:guess]
                guess = len(between) // 2
        return best
