"""A Report as text, as Markdown and as one HTML page."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from envbuilder import __version__
from envbuilder.matrix.versions import build_tag, key
from envbuilder.report.merge import JSON_NAME, PENDING, Line, Report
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


def variant(line: Line) -> str:
    """What tells a row from the others of its cell."""
    stack = line.stack
    if not stack:
        return line.id
    build = build_tag(stack.torch_cuda)
    rest = line.id.removeprefix(f"torch{stack.torch}-{build}-cuda{stack.cuda}-").replace("-", " ")
    return rest if stack.torch_cuda == stack.cuda else f"{build} {rest}"


def reason(line: Line) -> str:
    """The first failure, in one line."""
    if not line.failures:
        return ""
    first = line.failures[0]
    return ": ".join(filter(None, (first.checks, first.cause.strip().partition("\n")[0])))


@dataclass(frozen=True)
class Grid:
    toolkits: list[str]
    cells: dict[str, dict[str, list[Line]]]  # by torch, newest first, then by toolkit


def _grid(report: Report) -> Grid:
    cells: dict[str, dict[str, list[Line]]] = {}
    for line in report.lines:
        if line.stack:
            cells.setdefault(line.stack.torch, {}).setdefault(line.stack.cuda, []).append(line)
    return Grid(sorted({cuda for across in cells.values() for cuda in across}, key=key), cells)


def totals(report: Report) -> str:
    return ", ".join(f"{count} {words(outcome)}" for outcome, count in report.counts.items()) or "no rows"


def _render(template: str, report: Report) -> str:
    wrong = [line for line in report.lines if line.fell_from or not (line.passed or line.outcome in PENDING)]
    wrong.sort(
        key=lambda line: (not line.fell_from, tone(line.outcome) != "failed", line.outcome == "missing")
    )
    wrong_ids = {line.id for line in wrong}
    return render(
        template,
        report=report,
        grid=_grid(report),
        sections={
            "Need attention": wrong,
            "Passed": [line for line in report.lines if line.passed and line.id not in wrong_ids],
            "No result yet": [line for line in report.lines if not line.passed and line.id not in wrong_ids],
        },
        on_gpu=any(result.gpus for line in report.lines for result in line.results),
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
    width = max((len(line.id) for line in report.lines), default=0)
    lines = []
    for line in report.lines:
        fell = f"fell from {line.fell_from}" if line.fell_from else ""
        notes = "; ".join(filter(None, (fell, ", ".join(line.gpus), reason(line)[:200])))
        lines.append(f"{line.id:<{width}}  {line.outcome:<13}  {notes}".rstrip())
    return "\n".join([*lines, "", totals(report)])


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
