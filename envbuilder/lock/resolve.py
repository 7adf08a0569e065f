"""From a Request to a Lock, or to a refusal that says what clashes and what would lock."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuilder.lock.attempts import Unsolvable
from envbuilder.lock.choose import Choice
from envbuilder.lock.model import Lock
from envbuilder.lock.solve import Hints, Solver
from envbuilder.matrix import Request
from envbuilder.matrix.packages import load_package
from envbuilder.matrix.request import FIELDS, accepts, exact, name_of, split_build
from envbuilder.matrix.verdict import Incompatible, command_with
from envbuilder.project.facts import project_facts
from envbuilder.support.errors import EnvbuilderError, Refused, Unavailable
from envbuilder.support.progress import Reporter

_MOST_TRIES = 20
_MOST_SIDES = 5
_LONGEST_REASON = 330


def resolve(
    solver: Solver, request: Request, reporter: Reporter, hints: Hints | None = None, *, explain: bool = True
) -> Lock:
    """The lock's stack may not be the matrix's first choice: the extras have a say.

    Explaining a refusal takes further solves, which a caller with something else to try can do without.
    """
    try:
        with reporter.step("Solve the packages") as step:
            lock, notes = Choice(solver, request, hints or Hints()).solve()
            step.detail = f"{len(lock.conda)} from conda, {len(lock.python)} for pip"
    except (Unsolvable, Incompatible) as error:
        raise (explained(error, solver, request, reporter, hints) if explain else error) from None
    except Unavailable as error:
        if (
            "+" in (request.torch or "")
            and request.origins_of("torch")
            and solver.sources.torch_index in error.message
        ):
            command = command_with("lock", request, ["torch" + split_build(request.torch or "")[0]])
            error.hint = (
                f"{error.hint}\nThat build of torch is only on PyTorch's index. For PyPI's:\n  {command}"
            )
        raise
    for note in dict.fromkeys(notes):
        reporter.say(f"note: {note}")
    return lock


def explained(
    error: Refused, solver: Solver, request: Request, reporter: Reporter, hints: Hints | None = None
) -> Refused:
    """The refusal in a few lines, with a command that has been seen to lock."""
    if isinstance(error, Incompatible) and not error.verdict.overrides:
        return error
    with reporter.step("Look for an override that locks") as step:
        command = _Loosening(solver, request, hints or Hints()).command(error)
        step.detail = "found" if command else "none"
    message = _clash(request, error) if isinstance(error, Unsolvable) else error.message
    hint = (
        f"{'This locks' if request.arguments else 'It locks with'}:\n  {command}" if command else error.hint
    )
    return Refused(message, hint=hint or "Loosen a requirement, or choose another stack.", log=error.log)


def _account(error: Unsolvable) -> str:
    """The solver's reasoning, without its warnings and hints."""
    text = re.split(r"No solution found[^\n]*", error.output)[-1]
    return " ".join(re.split(r"\n\s*hint:", text)[0].split()).removeprefix("cause: ")


def _mentioned(error: Unsolvable, names: Iterable[str]) -> list[str]:
    words = {name_of(word) for word in re.findall(r"[A-Za-z](?:[\w.-]*\w)?", _account(error))}
    return [name for name in dict.fromkeys(names) if name in words]


def _clash(request: Request, error: Unsolvable) -> str:
    names = [*map(name_of, error.absent)] or _mentioned(error, (*(o.name for o in request.origins), *FIELDS))
    sides = [str(origin) for name in names for origin in request.origins_of(name)]
    sides += [f"--{name} {text}" for name in names if name in FIELDS and (text := _flag(request, name))]
    sides += [f"the stack {request.id}"] if request.id and set(names) & set(FIELDS) else []
    reason = re.sub(
        r"(?:all of:|one of:)? ?(?:([\w.-]+)[<>=!]\S+ )(?:\1[<>=!]\S+ ){2,}",
        r" \1 (any release) ",
        _account(error),
    )
    if len(reason) > _LONGEST_REASON:
        reason = f"{reason[: _LONGEST_REASON // 2]} [...] {reason[-_LONGEST_REASON // 2 :]}"
    limits = [
        f"{name}{limit.versions}: {limit.reason}"
        for name in {name_of(word) for word in reason.split()}
        for limit in load_package(name).limits
        if name + limit.versions in error.output
    ]
    head = (
        "These cannot be had" + (" together" if not error.absent else "")
        if len(sides) > 1
        else "This cannot be had"
    )
    listed = "".join(f"\n  - {side}" for side in [*dict.fromkeys(sides)][:_MOST_SIDES] + limits[:1])
    return f"{head}:{listed}\n{reason}" if sides else f"The packages cannot be solved: {reason}"


def _flag(request: Request, field: str) -> str | None:
    """What a flag says of one of the stack's packages. Flags are the user's last word, so none is loosened."""
    words = request.arguments
    if f"--{field}" in words[:-1]:
        return words[words.index(f"--{field}") + 1]
    return None if request.origins_of(field) else getattr(request, field)


class _Loosening:
    """Gives up the project's requirements that each failure names, the least important first."""

    def __init__(self, solver: Solver, request: Request, hints: Hints) -> None:
        self.solver, self.asked, self.request, self.hints = solver, request, request, hints
        self.loosened: list[str] = []
        self.without: list[str] = []

    def command(self, error: Refused) -> str | None:
        for _ in range(_MOST_TRIES):
            if not self._give_way(error):
                break
            try:
                lock, _ = Choice(self.solver, self.request, self.hints).solve()
            except (Unsolvable, Incompatible) as next_error:
                error = next_error
            except EnvbuilderError:
                break
            else:
                overrides = [text for name in self.loosened if (text := self._override(name, lock))]
                return (
                    command_with("lock", self.asked, overrides, self.without)
                    if overrides or self.without
                    else None
                )
        return None

    def _give_way(self, error: Refused) -> bool:
        before = self.request
        if isinstance(error, Incompatible):
            for text in error.verdict.overrides:
                self._loosen(name_of(text), text.partition("==")[2])
        elif isinstance(error, Unsolvable):
            absent = [name for name in map(name_of, error.absent) if self.asked.origins_of(name)]
            self.without += absent
            for name in absent:
                self._rewrite(name, drop=True)
            for name in () if absent else self._least_important(error):
                self._loosen(name)
        return self.request != before

    def _least_important(self, error: Unsolvable) -> Sequence[str]:
        limited = {
            o.name: o.text for o in self.asked.origins if re.search(r"[<>= @]", o.text.partition(";")[0])
        }
        names = _mentioned(error, (name for name in limited if name not in self.loosened))
        central = [*reversed(project_facts().dated_by), *reversed(FIELDS)]
        others = [name for name in names if name not in central]
        pinned = [name for name in others if "==" in limited[name]]
        return pinned or others or [name for name in central if name in names][:1]

    def _loosen(self, name: str, version: str = "") -> None:
        self.loosened += [name] if name not in self.loosened else []
        if name in FIELDS:
            text = f"=={version}" if version else _flag(self.asked, name)
            self.request = self.request.model_copy(update={name: text})
        else:
            self._rewrite(name, drop=False)

    def _rewrite(self, name: str, *, drop: bool) -> None:
        """Take the limits off a package. A pin stays as a preference, so that it moves only if it must."""
        extras, update = self.request.extras, {}
        for kind in ("wheels", "constraints", "conda"):
            texts = []
            for text in getattr(extras, kind):
                if name_of(text) != name:
                    texts.append(text)
                elif kind == "conda" and not drop:
                    texts.append(re.split(r"[^\w.-]", text)[0])
                elif not drop:
                    requirement = Requirement(text)
                    if (pin := exact(requirement)) and name not in project_facts().dated_by:
                        self.hints = replace(self.hints, keep={**self.hints.keep, name: pin})
                    requirement.specifier, requirement.url = SpecifierSet(), None
                    texts.append(str(requirement))
            update[kind] = tuple(texts)
        self.request = self.request.model_copy(update={"extras": extras.model_copy(update=update)})

    def _override(self, name: str, lock: Lock) -> str | None:
        """None if the project's own requirement holds after all."""
        if name in FIELDS:
            version, asked = getattr(lock.stack, name), getattr(self.asked, name)
            text, build = split_build(asked) if name == "torch" else (asked, None)
            holds = accepts(name, text, version) and build in (None, lock.stack.torch_cuda)
            return None if holds else f"{name}=={version}"
        found = next((p.version for p in reversed(lock.packages) if name_of(p.name) == name), None)
        texts = [
            text
            for text in (*self.asked.extras.wheels, *self.asked.extras.constraints)
            if name_of(text) == name
        ]
        if (
            found
            and texts
            and all(
                not r.url and r.specifier.contains(found, prereleases=True) for r in map(Requirement, texts)
            )
        ):
            return None
        return f"{name}=={found.partition('+')[0]}" if found and texts else name
