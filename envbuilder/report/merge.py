"""Merge results into one outcome for each row, and compare them with an earlier report."""

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from envbuilder.certificate.evidence import UNTESTED, is_about, latest, meets, rank, row_level
from envbuilder.certificate.levels import EARNED
from envbuilder.certificate.model import Certificate
from envbuilder.matrix import Stack, load_matrix
from envbuilder.matrix.versions import key
from envbuilder.report.results import Result, ResultSet, RowFailure, gather, read_plan, what_is_wrong
from envbuilder.support.errors import BadInput
from envbuilder.support.files import MEBIBYTE, read_text
from envbuilder.sweep.state import State, now

SCHEMA = 1
JSON_NAME = "report.json"
PENDING = ("untested", "planned", "building", "built", "queued", "running")
_PLACEHOLDERS = ("untested", "missing", "planned")  # they say only that the row exists
_OUTCOMES = {*EARNED, "failed", *_PLACEHOLDERS, *get_args(State)}


@dataclass(frozen=True)
class ReportRow:
    """One row of a report."""

    id: str
    outcome: str
    stack: Stack | None
    command: str
    results: tuple[Result, ...]  # those that count: the latest from each kind of machine
    fell_from: str | None = None

    @property
    def passed(self) -> bool:
        return rank(self.outcome) > 0

    @property
    def certificates(self) -> list[Certificate]:
        return [result.certificate for result in self.results if result.certificate]

    @property
    def gpus(self) -> list[str]:
        """Where it earned its outcome."""
        here = (result for result in self.results if result.certificate and result.outcome == self.outcome)
        return list(dict.fromkeys(result.place for result in here if result.place != "no GPU"))

    @property
    def failures(self) -> list[RowFailure]:
        return [failure for result in self.results for failure in result.failures]


@dataclass(frozen=True)
class Report:
    rows: tuple[ReportRow, ...]
    date: str  # of the newest result
    unreadable: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def fallen(self) -> list[ReportRow]:
        return [row for row in self.rows if row.fell_from]

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(row.outcome for row in self.rows)
        return dict(sorted(counted.items(), key=lambda pair: (-rank(pair[0]), pair[0] in PENDING, pair[0])))

    def below(self, level: str) -> list[ReportRow]:
        return [row for row in self.rows if not meets(row.outcome, level)]

    def to_json(self) -> dict[str, Any]:
        rows = [
            {
                "id": row.id,
                "level": row.outcome,
                "fell_from": row.fell_from,
                "stack": row.stack.model_dump(mode="json") if row.stack else None,
                "command": row.command,
                "results": [
                    {
                        "level": result.outcome,
                        "date": result.date or None,
                        **result.details(),
                        "failures": [vars(failure) for failure in result.failures],
                    }
                    for result in row.results
                ],
            }
            for row in self.rows
        ]
        about = {"schema": SCHEMA, "date": self.date, "counts": self.counts}
        return {
            **about,
            "fell": [row.id for row in self.fallen],
            "unreadable": self.unreadable,
            "rows": rows,
        }


def _current(results: Sequence[Result]) -> list[Result]:
    """A pass is also replaced by a later run with no result. Locks with other extras stand beside each other."""
    ordered = sorted(results, key=lambda result: result.date)
    checked: list[Result] = []
    for label in dict.fromkeys(result.label for result in ordered):
        alike = {id(one.certificate): one for one in ordered if one.certificate and one.label == label}
        kept = latest(one.certificate for one in alike.values() if one.certificate)
        checked += [alike[id(certificate)] for certificate in kept]
    newest = max((result.date for result in checked), default="")
    unchecked = [one for one in ordered if not one.certificate and one.outcome not in _PLACEHOLDERS]
    later = [result for result in unchecked if result.final or result.date >= newest]
    return [*checked, *later[-1:]] or ordered[-1:]


def _command(row_id: str, stack: Stack | None) -> str:
    try:
        usual = load_matrix().stack(row_id).gpus
    except BadInput:
        usual = ()
    targets = ["--gpu", ",".join(stack.gpus)] if stack and stack.gpus != usual else []
    return shlex.join(["envbuilder", "make", "--id", row_id, *targets])


def _merge_row(row_id: str, results: Sequence[Result]) -> ReportRow:
    current = _current(results)
    stack = next((result.stack for result in (*current, *results) if result.stack), None)
    command = next((result.command for result in results if result.command), None) or _command(row_id, stack)
    return ReportRow(
        row_id, row_level([result.outcome for result in current]), stack, command, tuple(current)
    )


def _order(row: ReportRow) -> tuple[object, ...]:
    stack = row.stack
    return (stack is None, [-part for part in key(stack.torch)] if stack else [], key(row.id), row.id)


def merge(
    found: ResultSet, plan: Sequence[Result] | None = None, baseline: Mapping[str, str] | None = None
) -> Report:
    """With a plan, a row that only the baseline has was dropped on purpose. Without one, it went missing."""
    by_row: dict[str, list[Result]] = {}
    planned = {result.row for result in plan or ()}
    for result in (*found.results, *(plan or ())):
        by_row.setdefault(result.label if result.label in planned else result.row, []).append(result)
    gone = (RowFailure("", "The earlier report has this row, and no result was found for it now."),)
    for row_id, level in (baseline or {}).items():
        if plan is None and rank(level) and row_id not in by_row:
            by_row[row_id] = [Result(row_id, "missing", "", failures=gone)]
    rows = []
    for row_id, results in by_row.items():
        row, before = _merge_row(row_id, results), (baseline or {}).get(row_id, "")
        rows.append(dataclasses.replace(row, fell_from=before) if rank(row.outcome) < rank(before) else row)
    date = max((result.date for result in found.results), default="") or now()
    return Report(tuple(sorted(rows, key=_order)), date, tuple(found.unreadable), tuple(found.ignored))


def read_baseline(path: Path) -> dict[str, str]:
    """Each row's level in an earlier report.json, in the folder that holds one, or in a folder of results."""
    if path.is_dir() and not (path / JSON_NAME).exists():
        levels = {row.id: row.outcome for row in merge(gather([path])).rows}
        if not levels:
            raise BadInput(f"{path} holds neither a {JSON_NAME} nor any result.")
        return levels
    file = path / JSON_NAME if path.is_dir() else path
    try:
        document = json.loads(read_text(file, limit=64 * MEBIBYTE))
        if isinstance(document["schema"], int) and document["schema"] > SCHEMA:
            raise BadInput(f"{file} is from a newer envbuilder.", hint="Upgrade envbuilder.")
        levels = {
            str(row["id"]).strip().lower(): str(row["level"]).strip().lower() for row in document["rows"]
        }
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(
            f"{file} is not a {JSON_NAME} that `matrix report` wrote: {what_is_wrong(error)}."
        ) from None
    if unknown := set(levels.values()) - _OUTCOMES:  # read as no level, it would hide a fall
        raise BadInput(f"{file} has the unknown level {min(unknown)!r}.")
    return levels


def build_report(paths: Sequence[Path], plan: Path | None = None, baseline: Path | None = None) -> Report:
    """With no paths, of the matrix's own rows and results."""
    expected = read_plan(plan) if plan else None
    found = gather(paths or list(load_matrix().folder.glob("results")))
    if not paths:
        rows = {stack.id: stack for stack in load_matrix().rows()}
        found.results = [
            one
            for one in found.results
            if not one.certificate or is_about(one.certificate, rows.get(one.row))
        ]
        expected = expected if plan else [Result(row_id, UNTESTED, "", rows[row_id]) for row_id in rows]
    return merge(found, expected, read_baseline(baseline) if baseline else None)
