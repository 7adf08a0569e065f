"""A Report as text, as Markdown and as one HTML page."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from envbuilder import __version__
from envbuilder.matrix.versions import build_tag, key
from envbuilder.report.merge import JSON_NAME, PENDING, Report, ReportRow
from envbuilder.support.errors import BadInput
from envbuilder.support.files import write_text
from envbuilder.support.progress import printable
from envbuilder.support.templates import render

_MARK = "Written by envbuilder matrix report"
_MARKS = {"index.html": _MARK, "report.md": _MARK, JSON_NAME: '"fell"'}
_SYMBOLS = {"certified": "🟢", "compiled": "🔵", "failed": "🔴", "stopped": "🟠", "pending": "⚪"}
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$@#!]")


def tone(outcome: str) -> str:
    """One of five colours. The word is always shown too."""
    if outcome in PENDING:
        return "pending"
    return "failed" if outcome == "error" else outcome if outcome in _SYMBOLS else "stopped"


def words(outcome: str) -> str:
    return outcome.replace("-", " ")


def escape(text: str) -> str:
    """Text that stays text in a Markdown table's cell."""
    return _SPECIAL.sub(r"\\\g<0>", printable(text).strip()).replace("\n", "<br>")


def code(text: str) -> str:
    text = " ".join(printable(text).splitlines())
    return escape(text) if re.search(r"[`|]", text) else f"`{text}`"


def variant(row: ReportRow) -> str:
    """What tells a row from the others of its cell."""
    stack = row.stack
    if not stack:
        return row.id
    build = build_tag(stack.torch_cuda)
    rest = row.id.removeprefix(f"torch{stack.torch}-{build}-cuda{stack.cuda}-").replace("-", " ")
    return rest if stack.torch_cuda == stack.cuda else f"{build} {rest}"


def reason(row: ReportRow) -> str:
    """The first failure, in one line."""
    if not row.failures:
        return ""
    first = row.failures[0]
    return ": ".join(filter(None, (first.checks, first.cause.strip().partition("\n")[0])))


@dataclass(frozen=True)
class _Grid:
    toolkits: list[str]
    cells: dict[str, dict[str, list[ReportRow]]]  # by torch, newest first, then by toolkit


def _grid(report: Report) -> _Grid:
    cells: dict[str, dict[str, list[ReportRow]]] = {}
    for row in report.rows:
        if row.stack:
            cells.setdefault(row.stack.torch, {}).setdefault(row.stack.cuda, []).append(row)
    return _Grid(sorted({cuda for across in cells.values() for cuda in across}, key=key), cells)


def totals(report: Report) -> str:
    return ", ".join(f"{count} {words(outcome)}" for outcome, count in report.counts.items()) or "no rows"


def _render(template: str, report: Report) -> str:
    wrong = [row for row in report.rows if row.fell_from or not (row.passed or row.outcome in PENDING)]
    wrong.sort(key=lambda row: (not row.fell_from, tone(row.outcome) != "failed", row.outcome == "missing"))
    wrong_ids = {row.id for row in wrong}
    return render(
        template,
        report=report,
        grid=_grid(report),
        sections={
            "Need attention": wrong,
            "Passed": [row for row in report.rows if row.passed and row.id not in wrong_ids],
            "No result yet": [row for row in report.rows if not row.passed and row.id not in wrong_ids],
        },
        on_gpu=any(one.tested_gpus for row in report.rows for one in row.certificates),
        totals=totals(report),
        mark=_MARK,
        version=__version__,
        symbols=_SYMBOLS,
        **{view.__name__: view for view in (tone, words, escape, code, variant, printable)},
    )


def markdown(report: Report) -> str:
    return _render("report/report.md.j2", report)


def html(report: Report) -> str:
    return _render("report/report.html.j2", report)


def text(report: Report) -> str:
    width = max((len(row.id) for row in report.rows), default=0)
    rows = []
    for row in report.rows:
        fell = f"fell from {row.fell_from}" if row.fell_from else ""
        notes = "; ".join(filter(None, (fell, ", ".join(row.gpus), reason(row)[:200])))
        rows.append(f"{row.id:<{width}}  {row.outcome:<13}  {notes}".rstrip())
    return "\n".join([*rows, "", totals(report)])


def refuse_foreign(folder: Path) -> None:
    for name, mark in _MARKS.items():
        if (path := folder / name).exists() and mark not in path.read_text("utf-8", "replace")[:4000]:
            raise BadInput(
                f"{path} is not a report of envbuilder's.", hint="Move it away, or choose another --out."
            )


def write(report: Report, folder: Path) -> str:
    """Gives the Markdown."""
    refuse_foreign(folder)
    write_text(folder / "index.html", html(report))
    write_text(folder / "report.md", page := markdown(report))
    write_text(folder / JSON_NAME, json.dumps(report.to_json()) + "\n")
    return page
