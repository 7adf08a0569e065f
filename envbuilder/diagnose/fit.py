"""Of the releases that would mend an error, choose the one that suits the rest of what is installed.

A release suits another package if it is within that one's requirements, and if each has the names that the other
imports. Among equals, the one of the environment's own time is taken.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from statistics import median_high

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import history, modules, needs, stated
from envbuilder.diagnose.history import Span
from envbuilder.diagnose.installed import Installed, Wish

# Nearly every program that trains imports some of these, and they import one another.
CORE = ("transformers", "accelerate", "peft", "trl", "datasets", "diffusers", "huggingface_hub", "torch")
_PROJECT_WEIGHT = 3  # against a package's wish, which may be that of one that the program never imports
_MOST_MOVES = 3
_TIED = ("stack", "compiled", "for_one_torch")
_MODEL_ZOOS = ("transformers", "diffusers")  # each step down loses models, and the program's may be one

State = Mapping[str, Version]  # by library
Move = tuple[str, Version]


@dataclass(frozen=True)
class Fit:
    pins: dict[str, Requirement]
    note: str
    weighed: Collection[str]  # the packages that are known to need no other limit


def _package(library: str) -> str:
    return modules.distribution(library) or library


def _movable(library: str) -> bool:
    """The others are tied to a torch, which has rules of its own."""
    tied = library in history.FOLLOW_TORCH or library.startswith("unsloth")
    return not tied and not any(modules.in_group(_package(library), g) for g in _TIED)


def _month(library: str, version: Version) -> int:
    return history.month(library, history.index(library, version))


@dataclass(frozen=True)
class _Solver:
    installed: Installed
    start: State
    demanded: Mapping[str, Requirement]  # by the log
    python: str

    def broken(self, state: State) -> Iterator[tuple[str, str]]:
        """Each library that could not be imported, with the one whose names it misses."""
        at = {library: history.index(library, version) for library, version in state.items()}
        return (pair for pair in permutations(state, 2) if needs.unmet(*pair, at[pair[0]], at[pair[1]]))

    def refused(self, state: State) -> list[Wish]:
        """A package that moves takes its wishes with it, and pip meets its new ones."""
        now = {_package(library): version for library, version in state.items()}
        moved = {_package(library) for library in state if state[library] != self.start[library]}
        return [
            wish
            for wish in self.installed.wishes
            if (version := now.get(wish.requirement.name))
            and wish.by not in moved
            and not wish.requirement.specifier.contains(version)
        ]

    def cost(self, state: State) -> int:
        weights = (
            1 if wish.by in self.installed.versions else _PROJECT_WEIGHT for wish in self.refused(state)
        )
        return sum(weights) + len(list(self.broken(state)))

    def releases(self, library: str) -> list[Version]:
        """Those that were read, or that someone pins, which the log and this Python accept."""
        package = _package(library)
        clauses = (
            c for w in self.installed.wishes if w.requirement.name == package for c in w.requirement.specifier
        )
        pinned = [c.version for c in clauses if c.operator == "==" and "*" not in c.version]
        limit = self.demanded.get(package, Requirement(package)).specifier
        minor = int(self.python.partition(".")[2] or 99)
        return [
            version
            for version in sorted(set(map(Version, [*history.versions(package), *pinned])))
            if version != self.start[library]
            and limit.contains(version)
            and history.python_floor(library, history.index(library, version)) <= minor
        ]

    def best(self, state: State, moves: list[Move], usual: Mapping[str, Requirement]) -> Move | None:
        """`usual` is what would be printed if nothing were known. Only a better fit is reason to leave it."""

        def rank(move: Move) -> tuple[int, bool, bool, int, int]:
            library, version = move
            pin = usual.get(_package(library))
            others = [_month(*one) for one in state.items() if one[0] != library and _movable(one[0])]
            late = _month(library, version) - median_high(others or [_month(library, state[library])])
            if version < state[library] and library in _MODEL_ZOOS:
                late = 0
            unusual = not pin or not pin.specifier.contains(version)
            newest = -history.index(library, version)
            return self.cost({**state, library: version}), unusual, late > 0, abs(late), newest

        return min(moves, key=rank, default=None)

    def followed(self, state: State) -> State:
        """With the libraries that the moves so far have left unable to import."""
        before = set(self.broken(self.start))
        for _ in range(_MOST_MOVES - 1):
            hurt = {library for pair in set(self.broken(state)) - before for library in pair}
            free = sorted(one for one in hurt if state[one] == self.start[one] and _movable(one))
            move = self.best(state, [(one, version) for one in free for version in self.releases(one)], {})
            if not move or self.cost(after := {**state, move[0]: move[1]}) >= self.cost(state):
                break
            state = after
        return state

    def either_side(self, span: Span, asker: str) -> list[Move]:
        """The releases that have a missing name, and those of its user that do without."""
        library, state = span.library, self.start
        if history.index(library, state[library]) in span.indices:
            return []  # it has changed since the run
        having = [v for v in self.releases(library) if history.index(library, v) in span.indices]
        moves = [(library, version) for version in having]

        def does(one: str, mark: str, version: Version) -> bool:
            use = history.find(one, mark + span.key)
            return bool(use and history.index(one, version) in use.indices)

        # A lazy import names the library that was being loaded, and not the one that failed.
        if asker in state and history.find(asker, f">{span.key}") and not does(asker, ">", state[asker]):
            asker = next((one for one in state if does(one, "!", state[one])), "")
        if asker not in state or asker == library:
            return moves
        too_old = history.index(library, state[library]) < span.runs[0][0]
        known = does(asker, ">", state[asker])
        for version in self.releases(asker):
            lead = _month(asker, version) - _month(library, state[library])
            free = not does(asker, ">", version) if known else lead < 0 if too_old else lead > 0
            moves += [(asker, version)] * (free and (version < state[asker]) == too_old)
        return moves


def _note(solver: _Solver, state: State) -> str:
    moved = [one for one in state if state[one] != solver.start[one]]
    steps = " and ".join(f"{_package(one)} from {solver.start[one]} to {state[one]}" for one in moved)
    note = f"What suits the other installed packages best is to move {steps}."
    for wish in [one for one in solver.refused(state) if one not in solver.refused(solver.start)][:2]:
        note += f" That goes against {wish.by}, which asks for {stated.spelled(wish.requirement)}."
    return note


def choose(
    installed: Installed,
    pins: Mapping[str, Requirement],
    missing: tuple[Span, str] | None,
    seen: Collection[str],
    demanded: Mapping[str, Requirement],
    python: str,
) -> Fit | None:
    """`missing` is the name that the error is about, and who wanted it. `seen` are the libraries in its traceback."""
    if len(pins) != 1 or not (pin := next(iter(pins.values()))).specifier or pin.extras:
        return None
    pinned = history.library_of(pin.name)
    involved = dict.fromkeys([*CORE, *seen, pinned, missing and missing[0].library])
    known = (one for one in involved if one and one in history.libraries())
    start = {one: installed.versions[_package(one)] for one in known if _package(one) in installed.versions}
    if pinned not in start or len(start) < 2 or not _movable(pinned):
        return None
    if pin.specifier.contains(start[pinned]):
        return None  # it has changed since the run
    solver = _Solver(installed, start, demanded, python)
    # A list of versions does not show which of them the project pins, so it is no ground to move the other side.
    if missing and missing[0].library in start and installed.read_here:
        moves = [move for move in solver.either_side(*missing) if _movable(move[0])]
    else:
        moves = [(pinned, version) for version in solver.releases(pinned) if pin.specifier.contains(version)]
    if not (move := solver.best(start, moves, {pin.name: history.capped(pin)})):
        return None
    state = solver.followed({**start, move[0]: move[1]})
    moved = {_package(one): state[one] for one in (move[0], *state) if state[one] != start[one]}
    exact = {name: Requirement(f"{name}=={version}") for name, version in moved.items()}
    return Fit(
        exact, _note(solver, state), [_package(one) for one in (CORE if installed.read_here else start)]
    )
