"""Choose rows of a matrix: by pattern, by shard, and by the GPU that will check them."""

import contextlib
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from envbuilder.matrix import Extras, Matrix, MatrixRow, Request, Stack, satisfies, serves
from envbuilder.matrix.gpus import ascending
from envbuilder.support.errors import BadInput, Refused
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.options import StackFlags

GITHUB_JOBS = 256  # the most that one job's matrix may have


@dataclass(frozen=True)
class SweepRow:
    id: str
    stack: Stack
    extras: Extras
    flags: tuple[str, ...]  # what names the row to `make` and `lock`

    @property
    def command(self) -> str:
        return shlex.join(["envbuilder", "make", *self.flags])

    def fields(self) -> dict[str, str]:
        """Strings only: a workflow would read the number 2.10 as 2.1."""
        stack = self.stack.model_dump(exclude={"id", "gpus"})
        return {"id": self.id, **stack, "gpus": ",".join(self.stack.gpus)}


def _matches(row_id: str, pattern: str) -> bool:
    """A glob matches the whole id. Plain text matches whole parts of it, so torch2.1 is not torch2.10."""
    if re.search(r"[*?\[]", pattern):
        return fnmatchcase(row_id, pattern)
    return re.search(rf"(?:^|-){re.escape(pattern)}(?:$|[-.])", row_id) is not None


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard takes K/N with K from 1 to N, as in 2/4, not {text!r}.")
    return int(match[1]), int(match[2])


def choose(ids: Sequence[str], patterns: Sequence[str] = (), shard: str | None = None) -> list[str]:
    """A pattern that matches nothing is refused: a mistyped one would make a night's run green and empty."""
    known, wanted = set(ids), set()
    for pattern in (text.strip().lower() for text in patterns):
        found = {pattern} if pattern in known else {row_id for row_id in ids if _matches(row_id, pattern)}
        if not found:
            raise BadInput(f"No row matches {pattern!r}.", hint="`envbuilder matrix list` shows the rows.")
        wanted |= found
    chosen = [row_id for row_id in ids if not patterns or row_id in wanted]
    if shard is None:
        return chosen
    number, count = parse_shard(shard)
    # Neighbours share their downloads, so a shard is a run of rows and not every Nth.
    return chosen[len(chosen) * (number - 1) // count : len(chosen) * number // count]


def has_own_targets(matrix: Matrix, row_id: str) -> bool:
    """Whether a team's file names the row's GPUs. Other rows gain the GPU that they are checked on."""
    return bool(matrix.resolve(Request(id=row_id)).gpus)


@dataclass(frozen=True)
class Selection:
    matrix: Matrix
    request: Request  # the GPU, the driver and torch's source
    patterns: Sequence[str] = ()
    matrix_file: Path | None = None
    shard: str | None = None
    project: Path | None = None  # every row is made with it. Alone, it is the one row: its own lock.

    @property
    def is_locked(self) -> bool:
        return bool(self.project and not self.patterns and not self.matrix_file)

    @property
    def make_flags(self) -> list[str]:
        """What `make` and `lock` need besides a row's id."""
        team = ["--matrix", str(self.matrix_file)] if self.matrix_file else []
        return [*([str(self.project)] if self.project else []), *team, *["--locked"] * self.is_locked]

    @property
    def flags(self) -> list[str]:
        """The same selection, for a command in a workflow."""
        named = {
            "--project": self.project,
            "--matrix": self.matrix_file,
            "--shard": self.shard,
            "--gpu": ",".join(self.request.gpus),
            "--driver": self.request.driver,
            "--torch-source": self.request.torch_source,
        }
        return [*self.patterns, *(str(word) for pair in named.items() if pair[1] for word in pair)]

    def _row(self, entry: MatrixRow, capabilities: Sequence[str]) -> SweepRow | None:
        stack, flags = entry.stack, ["--id", entry.id, *self.make_flags]
        if unserved := [gpu for gpu in capabilities if not serves(stack.gpus, gpu)]:
            if self.is_locked or has_own_targets(self.matrix, entry.id):
                return None
            stack = stack.model_copy(update={"gpus": ascending((*stack.gpus, *unserved))})
            flags += ["--gpu", ",".join(stack.gpus)]
        return SweepRow(entry.id, stack, entry.extras, tuple(flags))

    def _with_project(self, project: Path, entries: Sequence[MatrixRow]) -> list[MatrixRow]:
        if self.is_locked:
            if not (lock := Folder(project, project=True).read_lock()):
                raise BadInput(
                    f"{project} has no lock.", hint=f"Run `envbuilder lock {project}`, and commit it."
                )
            return [MatrixRow(id=lock.stack.id, stack=lock.stack, extras=lock.extras)]
        needs, rows = StackFlags(project).configured.read(), []
        for entry in entries:
            with contextlib.suppress(Refused):  # the project's pins rule this row out
                request = needs.apply(Request(extras=entry.extras), self.matrix.catalog)
                if satisfies(entry.stack, request):
                    rows.append(entry.model_copy(update={"extras": request.extras}))
        return rows

    def rows(self) -> list[SweepRow]:
        narrowed = self.request.model_copy(update={"arguments": ()}) != Request()
        entries = self.matrix.matching(self.request) if narrowed else self.matrix.entries().rows
        entries = self._with_project(self.project, entries) if self.project else entries
        capabilities = self.matrix.capabilities(self.request)
        rows = {row.id: row for entry in entries if (row := self._row(entry, capabilities))}
        if not rows:
            raise BadInput(
                "No row suits that GPU, driver, source and project."
                if narrowed or self.project
                else "The matrix has no rows."
            )
        return [rows[row_id] for row_id in choose(list(rows), self.patterns, self.shard)]


def refuse_too_many(rows: Sequence[SweepRow]) -> None:
    if len(rows) > GITHUB_JOBS:
        shards = math.ceil(len(rows) / GITHUB_JOBS)
        raise BadInput(
            f"GitHub runs at most {GITHUB_JOBS} jobs from one matrix, and there are {len(rows)} rows.",
            hint=f"Narrow them with patterns, or split them in {shards}, as in --shard 1/{shards}.",
        )


def table(rows: Sequence[SweepRow]) -> str:
    width = max(len(row.id) for row in rows)
    lines = [
        ("id", "DeepSpeed", "targets"),
        *((r.id, r.stack.deepspeed, " ".join(r.stack.gpus)) for r in rows),
    ]
    return "\n".join(f"{row_id:<{width}}  {deepspeed:<9}  {targets}" for row_id, deepspeed, targets in lines)
