"""Every version that the matrix knows, and the stack that an id stands for."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import NamedTuple

from envbuilder.matrix.data import Row, StacksFile, Tables
from envbuilder.matrix.gpus import ascending
from envbuilder.matrix.request import accepts, label
from envbuilder.matrix.rules import PACKAGES, UNKNOWN, Facts, Rules
from envbuilder.matrix.versions import build_tag, from_build_tag, key, minor
from envbuilder.support.errors import BadInput
from envbuilder.support.stack import Stack

SUFFIXES = {"deepspeed": "ds", "triton": "triton", "bitsandbytes": "bnb"}
_ID = re.compile(
    r"torch(?P<torch>[\d.]+)-(?P<tag>cu\d+)-cuda(?P<cuda>[\d.]+)-py(?P<python>[\d.]+)"
    + "".join(rf"(?:-{short}(?P<{field}>\d[\d.post]*))?" for field, short in SUFFIXES.items())
    + r"(?P<index>-pytorch)?"
)


class Base(NamedTuple):
    """One build of torch with one toolkit."""

    torch: str
    torch_cuda: str
    torch_source: str
    cuda: str

    def facts(self) -> dict[str, str]:
        return {**UNKNOWN, **self._asdict()}


def base_of(facts: Facts) -> Base:
    return Base(facts["torch"], facts["torch_cuda"], facts["torch_source"], facts["cuda"])


def facts_of(stack: Stack) -> dict[str, str]:
    targets = " ".join(stack.gpus)
    return {
        **UNKNOWN,
        **{field: getattr(stack, field) for field in PACKAGES},
        "target": targets,
        "gpu": targets,
    }


def distance(first: str, second: str) -> int:
    """How far apart two versions are, a major outweighing any minor."""
    left, right = ((*key(version), 0, 0, 0)[:3] for version in (first, second))
    return abs(sum((a - b) * weight for a, b, weight in zip(left, right, (10_000, 100, 1), strict=True)))


class Catalog:
    """Raises ValueError for rows that contradict the tables or the rules."""

    def __init__(self, stacks: StacksFile, tables: Tables, rules: Rules) -> None:
        self.rules = rules
        self.targets = stacks.targets
        self._tables = tables
        self._rows = [self._row_facts(row) for row in stacks.rows]
        self.known = {
            field: sorted({*table, *(row[field] for row in self._rows)}, key=key, reverse=True)
            for field, table in tables.items()
        }
        self.pypi_build = {torch: columns.get("pypi") for torch, columns in tables["torch"].items()}
        self.builds = {
            torch: set(tables["torch"].get(torch, {}).get("builds", "").split())
            for torch in self.known["torch"]
        }
        for row in self._rows:
            self.builds[row["torch"]].add(row["torch_cuda"])
            if row["torch_source"] == "pypi":
                self.pypi_build.setdefault(row["torch"], row["torch_cuda"])
        self.known["torch_cuda"] = sorted(set().union(*self.builds.values()), key=key, reverse=True)
        self._in_rows = {field: {row[field] for row in self._rows} for field in self.known}
        self._models: dict[tuple[Base, str], Facts] = {}
        self._defaults: dict[tuple[Base, str], Facts] = {}
        self._orders: dict[tuple[str, str, str | None], list[str]] = {}
        self._stacks: dict[tuple[str, ...], Stack] = {}
        self.rows = tuple(self._checked(row) for row in self._rows)
        ids = [row.id for row in self.rows]
        if twice := {name for name in ids if ids.count(name) > 1}:
            raise ValueError(f"two rows are {min(twice)}")

    def column(self, field: str, version: str, name: str) -> str:
        return self._tables[field].get(version, {}).get(name, "")

    def released(self, field: str, version: str) -> str:
        """The day, or a text that sorts after every day."""
        return self.column(field, version, "released") or "later"

    def _row_facts(self, row: Row) -> dict[str, str]:
        build = row.torch_cuda or row.cuda
        on_pypi = self.column("torch", row.torch, "pypi") in ("", build)
        facts = {
            **UNKNOWN,
            **{field: getattr(row, field) or "" for field in PACKAGES},
            "torch_cuda": build,
            "torch_source": row.torch_source or ("pypi" if on_pypi else "pytorch"),
            "gcc": row.gcc or self.column("cuda", row.cuda, "gcc"),
            "triton": row.triton or self.column("torch", row.torch, "triton"),
            "target": " ".join(row.gpus or ()),
        }
        for field in ("gcc", "triton"):
            if not facts[field]:
                raise ValueError(f"the row of torch {row.torch} with CUDA {row.cuda} needs a {field}")
        return facts

    def _checked(self, row: Facts) -> Stack:
        stack = self.stack(row)
        if problems := self.rules.problems({**row, "gpu": row["target"]}):
            raise ValueError(f"row {stack.id} breaks the rule {problems[0].rule}: {problems[0].message}")
        if (stack.gcc, stack.numpy) != (row["gcc"], row["numpy"]):
            raise ValueError(f"row {stack.id} differs in gcc or numpy from the first row of its kind")
        return stack

    def model(self, base: Base, python: str = "") -> Facts:
        """The row most like this: its versions are the first choice for whatever is left open."""
        if (base, python) not in self._models:
            self._models[base, python] = min(
                self._rows,
                key=lambda row: (
                    distance(minor(row["torch"]), minor(base.torch)),
                    row["torch_cuda"] != base.torch_cuda,
                    row["cuda"] != base.cuda,
                    row["torch_source"] != base.torch_source,
                    row["torch"] != base.torch,
                    row["python"] != python,
                ),
            )
        return self._models[base, python]

    def choices(self, field: str, first: str, spec: str | None = None) -> list[str]:
        """Known versions that meet the spec: `first`, those of other rows, then the rest from the newest."""
        if (field, first, spec) not in self._orders:
            # Rows that stand in for a faulty release came later, and must not change what an id means.
            usual = set(self._in_rows[field]) - {
                self.column(field, one, "instead") for one in self.known[field]
            }

            def rank(version: str) -> tuple[bool, int]:
                near = version == first or version in usual or field == "python"
                return not near, distance(version, first) if near else 0

            versions = [v for v in self.known[field] if spec is None or accepts(field, spec, v)]
            self._orders[field, first, spec] = sorted(versions, key=rank)
        return self._orders[field, first, spec]

    def pick(
        self,
        facts: dict[str, str],
        field: str,
        choices: Iterable[str],
        also: Callable[[Facts], Sized] = lambda _: (),
    ) -> None:
        """Set the field to the first choice that breaks no rule, or else to the one that breaks fewest.

        `also` gives further problems to count.
        """
        best, fewest = "", float("inf")
        for facts[field] in choices:
            count = len(self.rules.problems(facts, field)) + len(also(facts))
            if count == 0:
                return
            if count < fewest:
                best, fewest = facts[field], count
        facts[field] = best

    def defaults(self, base: Base, python: str) -> Facts:
        """What an id without suffixes means. No request and no machine has a say in it."""
        if (base, python) not in self._defaults:
            model = self.model(base, python)
            gcc = model["gcc"] if model["cuda"] == base.cuda else self.column("cuda", base.cuda, "gcc")
            facts = {**base.facts(), "python": python, "gcc": gcc or model["gcc"]}
            for field in ("triton", "deepspeed", "bitsandbytes"):
                self.pick(facts, field, self.choices(field, model[field]))
            self._defaults[base, python] = facts
        return self._defaults[base, python]

    def stack(self, chosen: Facts) -> Stack:
        """The stack with these versions. Its gcc, numpy, default targets and id all follow from them."""
        base, python = base_of(chosen), chosen["python"]
        identity = (*base, python, *(chosen[field] for field in SUFFIXES))
        if identity not in self._stacks:
            defaults, model = self.defaults(base, python), self.model(base, python)
            facts = {**defaults, **{field: chosen[field] for field in SUFFIXES}}
            self.pick(facts, "numpy", self.choices("numpy", model["numpy"]))
            name = f"torch{base.torch}-{build_tag(base.torch_cuda)}-cuda{base.cuda}-py{python}"
            name += "".join(f"-{short}{facts[f]}" for f, short in SUFFIXES.items() if facts[f] != defaults[f])
            if base.torch_source == "pytorch" and self.pypi_build.get(base.torch) == base.torch_cuda:
                name += "-pytorch"
            gpus = self._workable(facts, model["target"].split() or self.targets)
            self._stacks[identity] = Stack.model_validate(
                {"id": name, "gpus": gpus, **{f: facts[f] for f in PACKAGES}}
            )
        return self._stacks[identity]

    def _workable(self, facts: Facts, targets: Sequence[str]) -> tuple[str, ...]:
        def works(target: str) -> bool:
            trial = {**facts, "target": target, "gpu": target}
            return not (self.rules.problems(trial, "target") or self.rules.problems(trial, "gpu"))

        return ascending([target for target in targets if works(target)] or targets[:1])

    def unknown(self, asked: Mapping[str, str]) -> dict[str, str]:
        """For each field whose spec no known version meets, the known version that is nearest to it."""
        return {
            field: min(self.known[field], key=functools.partial(distance, re.split("[,+]", spec)[0]))
            for field, spec in asked.items()
            if field in self.known and not any(accepts(field, spec, v) for v in self.known[field])
        }

    def require_known(self, asked: Mapping[str, str]) -> None:
        for field in self.unknown(asked):
            known = ", ".join(reversed(self.known[field]))
            raise BadInput(f"Unknown version of {label(field)}: {asked[field]}.", hint=f"Known: {known}.")

    def is_id(self, text: str) -> bool:
        return _ID.fullmatch(text.strip().lower()) is not None

    def from_id(self, stack_id: str) -> Stack:
        match = _ID.fullmatch(stack_id.strip().lower())
        build = from_build_tag(match["tag"]) if match else None
        if match and build:
            named = {field: match[field] for field in ("torch", "cuda", "python", *SUFFIXES) if match[field]}
            if all(version in self.known[field] for field, version in named.items()):
                on_pypi = self.pypi_build.get(match["torch"]) == build and not match["index"]
                base = Base(match["torch"], build, "pypi" if on_pypi else "pytorch", match["cuda"])
                return self.stack({**self.defaults(base, match["python"]), **named})
        raise BadInput(
            f"Unknown id {stack_id[:200]!r}.",
            hint=f"`envbuilder list` shows the rows, such as {self.rows[0].id}. A team's needs --matrix.",
        )
