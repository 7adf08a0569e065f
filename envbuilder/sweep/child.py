"""Run envbuilder as a child, so that no failure in one row can end a sweep."""

import json
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from envbuilder.support import ci_log, process
from envbuilder.support.progress import Step
from envbuilder.sweep.state import RowFolder

TOLD_TO_STOP = (130, -signal.SIGTERM, -signal.SIGINT)


def child_environment() -> dict[str, str]:
    """The parent speaks to CI. A child's folds and summary would repeat it."""
    return {name: value for name, value in os.environ.items() if name not in ci_log.VARIABLES}


def call(
    arguments: Sequence[str],
    logs: Path | None = None,
    step: Step | None = None,
    variables: Mapping[str, str] | None = None,
) -> process.Finished:
    def follow(line: str) -> None:
        if step and line.strip():
            step.detail = " ".join(line.split())  # shown as it is. Only the child's JSON is read.

    return process.run(
        [*process.own_command(), *arguments, "--json"],
        env={**child_environment(), **(variables or {})},
        log=logs / "sweep.log" if logs else None,
        capture=True,
        on_line=follow,
    )


def note_error(folder: RowFolder, ended: process.Finished) -> None:
    """Why a child left no result."""
    if ended.returncode in TOLD_TO_STOP:
        folder.note("interrupted", "envbuilder was told to stop.")
    elif ended.returncode < 0:
        folder.note("killed", f"envbuilder was ended by signal {-ended.returncode}.")
    else:
        try:
            said = json.loads(ended.stdout)
            folder.note("error", said["error"], said.get("hint", ""))
        except (ValueError, KeyError, TypeError):
            last = ended.output.strip().rpartition("\n")[2]
            folder.note("error", f"envbuilder ended with exit status {ended.returncode}: {last}")


def note_checks(folder: RowFolder, ended: process.Finished) -> None:
    if ended.returncode in (0, 1) and folder.certificate():
        folder.note("checked")
    else:
        note_error(folder, ended)
