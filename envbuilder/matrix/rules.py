"""The one evaluator of matrices/rules.toml."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from envbuilder.matrix.data import Rule, Tables
from envbuilder.matrix.versions import build_tag, describe, is_spans, within
from envbuilder.support.record import Record

PACKAGES = (
    "torch",
    "torch_cuda",
    "torch_source",
    "cuda",
    "python",
    "gcc",
    "deepspeed",
    "triton",
    "bitsandbytes",
    "numpy",
)
# These hold several capabilities, and a rule must hold for each: `target` is compiled for,
# `device` is in the machine or was asked for, and `gpu` is either.
SEVERAL = ("target", "device", "gpu")
UNKNOWN: Mapping[str, str] = dict.fromkeys((*PACKAGES, *SEVERAL, "driver", "glibc"), "")

NO_TOOLCHAIN = "toolkit-nvcc"  # the one rule about what envbuilder can make, not about what can work

Facts = Mapping[str, str]  # every name in UNKNOWN; an empty value is not known, and breaks no rule

_PLACEHOLDER = re.compile(r"\{(\w+)(?:\.(\w+))?\}")
_DERIVED: dict[str, Callable[[str], str]] = {"major": lambda version: version.split(".")[0], "tag": build_tag}


class Problem(Record):
    rule: str
    message: str
    source: str


class Limit(NamedTuple):
    package: str
    specifier: str
    why: Problem


class _Outcome(NamedTuple):
    problems: tuple[Problem, ...]
    limits: tuple[Limit, ...]


class _Judge:
    """One rule, with its answers remembered by the few facts that it reads."""

    def __init__(self, rule: Rule, tables: Tables) -> None:
        self.rule = rule
        self._tables = tables
        self.reads = frozenset(self._validated_facts())
        self._several = [name for name in SEVERAL if name in self.reads]
        self._key = itemgetter(*self.reads)
        self._answers: dict[object, _Outcome] = {}

    def _validated_facts(self) -> Iterator[str]:
        yield from self._placeholders(self.rule.reason.replace("{needs}", ""))
        for case in self.rule.cases:
            if not case.needs and not case.limits:
                raise ValueError(f"rule {self.rule.id} has a case with neither needs nor limits")
            for name, spans in (*case.when.items(), *case.needs.items()):
                if name not in UNKNOWN:
                    raise ValueError(f"rule {self.rule.id} names {name}, not one of {', '.join(UNKNOWN)}")
                yield name
                yield from self._placeholders(spans)
                for text in self._readings(spans):
                    if not is_spans(text):
                        raise ValueError(f"rule {self.rule.id}: {name} = {text!r} is not a list of spans")
            for package, specifier in case.limits.items():
                yield from self._placeholders(specifier)
                yield package if package in UNKNOWN else "torch"
                for text in self._readings(specifier):
                    try:
                        SpecifierSet(text)
                    except InvalidSpecifier:
                        raise ValueError(f"rule {self.rule.id}: {package}{text} is not PEP 440") from None

    def _placeholders(self, text: str) -> Iterator[str]:
        for name, column in _PLACEHOLDER.findall(text):
            columns = (column in row for row in self._tables.get(name, {}).values())
            if name not in UNKNOWN or (column and column not in _DERIVED and not any(columns)):
                raise ValueError(f"rule {self.rule.id} reads {name}.{column}, which versions.toml lacks")
            yield name

    def _readings(self, text: str) -> set[str]:
        """What a condition can turn into: every cell of the column that it names."""
        match = _PLACEHOLDER.search(text)
        if match and match[2] and match[2] not in _DERIVED:
            cells = {row[match[2]] for row in self._tables[match[1]].values() if match[2] in row}
            return {text.replace(match[0], cell) for cell in cells}
        return {_PLACEHOLDER.sub("1", text)}

    def _fill(self, text: str, facts: Facts, show: Callable[[str], str] = str) -> str | None:
        """The text with its placeholders filled in, or None if one is not known."""
        for match in _PLACEHOLDER.finditer(text):
            name, column = match.groups()
            value = facts[name]
            if value and column in _DERIVED:
                value = _DERIVED[column](value)
            elif column:
                value = self._tables[name].get(value, {}).get(column, "")
            if not value:
                return None
            text = text.replace(match[0], show(value) if is_spans(value) else value)
        return text

    def _problem(self, needs: str, facts: Facts) -> Problem:
        shown = {name: value or "?" for name, value in facts.items()}
        reason = self.rule.reason.replace("{needs}", needs)
        message = self._fill(reason, shown, describe) or reason
        return Problem(rule=self.rule.id, message=message, source=self.rule.source)

    def _evaluate(self, facts: Facts) -> Iterator[Problem | Limit]:
        for case in self.rule.cases:
            if not holds(case.when, facts):
                continue
            for name, template in case.needs.items():
                spans = self._fill(template, facts)
                if spans and facts[name] and not within(facts[name], spans):
                    yield self._problem(describe(spans), facts)
                    return
            for package, template in case.limits.items():
                if specifier := self._fill(template, facts):
                    why = self._problem(package + specifier, facts)
                    yield Limit(package, specifier, why)
                    if facts.get(package) and facts[package] not in SpecifierSet(specifier):
                        yield why

    def __call__(self, facts: Facts) -> _Outcome:
        key = self._key(facts)
        outcome = self._answers.get(key)
        if outcome is None:
            each = itertools.product(*(facts[name].split() or [""] for name in self._several))
            found = dict.fromkeys(
                item
                for values in each
                for item in self._evaluate({**facts, **dict(zip(self._several, values, strict=True))})
            )
            outcome = self._answers[key] = _Outcome(
                tuple(item for item in found if isinstance(item, Problem)),
                tuple(item for item in found if isinstance(item, Limit)),
            )
        return outcome


def holds(when: Mapping[str, str], facts: Facts) -> bool:
    return all(facts[name] and within(facts[name], spans) for name, spans in when.items())


class Rules:
    """Raises ValueError for a rule that is malformed."""

    def __init__(self, rules: Iterable[Rule], tables: Tables) -> None:
        judges = [_Judge(rule, tables) for rule in rules]
        self.ids = [judge.rule.id for judge in judges]
        if twice := {name for name in self.ids if self.ids.count(name) > 1}:
            raise ValueError(f"two rules are called {min(twice)}")
        self._errors = [judge for judge in judges if not judge.rule.warning]
        self._warnings = [judge for judge in judges if judge.rule.warning]
        self._limiting = [judge for judge in judges if any(case.limits for case in judge.rule.cases)]
        self._about = {name: [judge for judge in self._errors if name in judge.reads] for name in UNKNOWN}
        self._keys: dict[str | None, Callable[[Facts], object]] = {None: itemgetter(*UNKNOWN)}
        for name, judges in self._about.items():
            self._keys[name] = itemgetter(*{name}.union(*(judge.reads for judge in judges)))
        self._problems: dict[object, Sequence[Problem]] = {}

    def problems(self, facts: Facts, about: str | None = None) -> Sequence[Problem]:
        """The rules that the facts break; with `about`, only those that read that fact."""
        judges = self._errors if about is None else self._about[about]
        key = (about, self._keys[about](facts))
        if key not in self._problems:
            self._problems[key] = [problem for judge in judges for problem in judge(facts).problems]
        return self._problems[key]

    def warnings(self, facts: Facts) -> list[Problem]:
        return [problem for judge in self._warnings for problem in judge(facts).problems]

    def limits(self, facts: Facts) -> list[Limit]:
        return [limit for judge in self._limiting for limit in judge(facts).limits]
