"""Inside CI: failures as annotations, the logs behind them as folds, and the checks as the job's summary."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from envbuilder.support import ci_log
from envbuilder.support.errors import EnvbuilderError
from envbuilder.support.progress import printable

if TYPE_CHECKING:
    from envbuilder.certificate.model import Certificate
    from envbuilder.report.merge import Report

_LOG_LINES = 200


def _annotate(title: str, *parts: str | None) -> None:
    sys.stderr.write(ci_log.annotation(printable(title), printable("\n".join(filter(None, parts)))))


def _quote(log: Path) -> None:
    """The runner's files are gone by the time that someone reads the job."""
    try:
        lines = log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
    except OSError:
        return
    sys.stderr.write(ci_log.quoted(printable(f"The end of {log.name}"), printable("\n".join(lines))))


def error(problem: EnvbuilderError) -> None:
    if ci_log.active():
        if problem.log:
            _quote(problem.log)
        _annotate("envbuilder", problem.message, problem.hint)


def checks(certificate: "Certificate", logs: Path, required: str | None = None) -> None:
    if not ci_log.active():
        return
    from envbuilder.certificate.evidence import meets
    from envbuilder.certify import suite, views
    from envbuilder.report.pages import escape
    from envbuilder.report.results import failures

    name = certificate.stack.id if certificate.stack else certificate.subject.kind
    verdict = views.verdict(certificate)
    for check in certificate.failures:
        _quote(suite.log_file(logs, check.name))
    for failure in failures(certificate):
        _annotate(f"{name}: {failure.checks or 'failed'}", failure.cause, failure.fix)
    if required and certificate.level != "failed" and not meets(certificate.level, required):
        _annotate(f"{name}: not {required}", verdict)
    rows = [
        f"| {escape(check.name)} | {check.status if check.status == 'passed' else f'**{check.status}**'} "
        f"| {check.seconds:.1f} | {escape(f'{check.message} {check.fix}')} |"
        for check in certificate.checks
    ]
    head = [f"### {escape(name)}", "", escape(verdict), "", "| Check | Status | Seconds | Cause |"]
    ci_log.add_to_summary("\n".join([*head, "| --- | --- | ---: | --- |", *rows, ""]))


def rows(report: "Report", markdown: str) -> None:
    from envbuilder.report.merge import PENDING
    from envbuilder.report.pages import reason

    for line in report.rows:
        if line.fell_from or not (line.passed or line.outcome in PENDING):
            fell = f"It was {line.fell_from}." if line.fell_from else None
            _annotate(f"{line.id}: {line.outcome}", fell, reason(line))
    ci_log.add_to_summary(markdown)
