"""Find results in whatever left them: sweeps, CI jobs, made folders and a matrix's results/."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from envbuilder.certificate.evidence import is_about, is_rehearsal, parse_certificate, place, shortfalls
from envbuilder.certificate.model import SIZE_LIMIT, Certificate
from envbuilder.matrix import Stack
from envbuilder.support.errors import BadInput
from envbuilder.support.files import MEBIBYTE, read_text
from envbuilder.support.record import first_problem
from envbuilder.sweep import state, tasks
from envbuilder.sweep.state import RowFolder, RowStatus
from envbuilder.workflow.folder import CERTIFICATE

MAKE_JSON = "make.json"  # what `make --json` printed in a CI job, kept as ID/STAGE/make.json
_NOT_SEARCHED = ("logs", "env", "slurm")
_UNFINISHED = {
    "planned": "The sweep has not reached this row.",
    "building": "Its build has not ended: it is still going, or the sweep was killed.",
    "built": "It is built, and was not yet handed to Slurm.",
    "running": "It has not ended: it is still going, or the sweep was killed.",
}


@dataclass(frozen=True)
class RowFailure:
    checks: str  # those that share this cause; empty when no check ran
    cause: str
    fix: str = ""


@dataclass(frozen=True)
class Result:
    """One attempt at one row. Its outcome is a certificate's level, or why there is no certificate."""

    row: str
    outcome: str
    date: str
    stack: Stack | None = None
    failures: tuple[RowFailure, ...] = ()
    command: str = ""
    certificate: Certificate | None = None
    label: str = ""  # the folder of a bare certificate, where its name may be that of a team's row
    final: bool = False  # its date is only a file's, so no certificate is taken to be later

    @property
    def place(self) -> str:
        return place(self.certificate) if self.certificate else ""

    def details(self) -> dict[str, object]:
        """Of the run, as report.json has them."""
        found = self.certificate
        return {
            "gpus": [gpu.name for gpu in found.tested_gpus] if found else [],
            "driver": found and found.host.driver,
            "image": bool(found and found.subject.kind == "image"),
            "lock_digest": found and found.lock_digest,
        }


def failures(certificate: Certificate) -> tuple[RowFailure, ...]:
    causes: dict[tuple[str, str], list[str]] = {}
    for check in certificate.failures:
        causes.setdefault((check.message or check.status, check.fix), []).append(check.name)
    if certificate.level == "failed" and not causes:
        return (RowFailure("", "; ".join(shortfalls(certificate))),)
    return tuple(RowFailure(", ".join(names), *cause) for cause, names in causes.items())


def _from_status(status: RowStatus) -> Result:
    failure = RowFailure("", status.cause or _UNFINISHED.get(status.state, ""), status.fix)
    return Result(status.id, status.state, status.date, status.stack, (failure,), status.command)


def _is_about(certificate: Certificate, row: str) -> bool:
    """A team's row adds to the id of its stack."""
    return certificate.stack is not None and f"{row}-".startswith(f"{certificate.stack.id}-")


@dataclass
class ResultSet:
    results: list[Result] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    _with_slurm: list[tuple[RowFolder, RowStatus]] = field(default_factory=list)

    def certificate(self, path: Path, text: str, row: str | None = None, command: str = "") -> None:
        certificate = parse_certificate(text, source=str(path))
        if row and not _is_about(certificate, row):
            raise BadInput(f"{path} is not a certificate of {row}.")
        if row and is_rehearsal(
            certificate
        ):  # left out, the row would vanish from a sweep that then succeeds
            raise BadInput(f"{path} is of a rehearsal on a stand-in GPU.")
        if not (certificate.stack and is_about(certificate)):
            self.ignored.append(
                f"{path} is for no row: it is of an interpreter, a rehearsal or only some checks."
            )
        else:
            name, stack_id = path.parent.name, certificate.stack.id
            label = name if not row and name.startswith(f"{stack_id}-") else ""
            about = (certificate.level, certificate.date, certificate.stack, failures(certificate))
            self.results.append(Result(row or stack_id, *about, command, certificate, label))

    def sweep_row(self, folder: RowFolder, status: RowStatus) -> None:
        if status.state != "checked":
            self.results.append(_from_status(status))
            return
        path = folder.path / CERTIFICATE
        try:
            self.certificate(path, read_text(path, limit=SIZE_LIMIT), status.id, status.command)
        except BadInput as error:
            self.results.append(_from_status(status.changed("error", error.message)))

    def make_json(self, path: Path) -> None:
        row, stage, text = path.parent.parent.name, path.parent.name, read_text(path, limit=SIZE_LIMIT)
        outcome, failure = (
            "killed",
            RowFailure("", f"The {stage} job was stopped, or ran out of time, with no result."),
        )
        try:
            if '"check_set"' in text:
                return self.certificate(path, text, row)
            said = json.loads(text)
            outcome, failure = "error", RowFailure("", f"{stage}: {said['error']}", str(said.get("hint", "")))
        except BadInput as error:
            outcome, failure = "error", RowFailure("", error.message)
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        date = time.strftime(state.DATE, time.gmtime(path.stat().st_mtime))
        self.results.append(Result(row, outcome, date, failures=(failure,), final=True))

    def file(self, path: Path, *, named: bool) -> None:
        try:
            if path.name == state.NAME:
                folder = RowFolder(path.parent)
                if (status := folder.status()).in_slurm:
                    self._with_slurm.append((folder, status))
                else:
                    self.sweep_row(folder, status)
            elif path.name == MAKE_JSON and path.parent.parent.name.startswith("torch"):
                self.make_json(path)
            elif (
                named
                or path.name == CERTIFICATE
                or path.parent.name.startswith("torch")
                or _looks_right(path)
            ):
                self.certificate(path, read_text(path, limit=SIZE_LIMIT))
        except BadInput as error:
            if named:
                raise
            self.unreadable.append(error.message)

    def folder(self, top: Path) -> None:
        def refused(error: OSError) -> None:
            self.unreadable.append(f"Cannot read {error.filename}: {error.strerror}.")

        for parent, folders, names in os.walk(top, onerror=refused):
            folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_SEARCHED)
            own = [name for name in (state.NAME, MAKE_JSON, CERTIFICATE) if name in names][:1]
            for name in own or sorted(name for name in names if name.lower().endswith(".json")):
                self.file(Path(parent, name), named=False)

    def ask_slurm(self) -> None:
        known = tasks.query([status for _, status in self._with_slurm])
        for folder, _ in self._with_slurm:
            status = folder.status()
            self.sweep_row(folder, tasks.settled(folder, status, known) if status.in_slurm else status)


def _looks_right(path: Path) -> bool:
    """Folders of results hold other JSON too."""
    try:
        with path.open("rb") as file:
            start = file.read(SIZE_LIMIT)
    except OSError:
        return True  # reading it again gives the message
    return b'"check_set"' in start and b'"checks"' in start


def gather(paths: Sequence[Path]) -> ResultSet:
    found = ResultSet()
    for path in dict.fromkeys(path.absolute() for path in paths):
        if path.is_dir():
            found.folder(path)
        else:
            found.file(path, named=True)
    found.ask_slurm()
    return found


def what_is_wrong(error: Exception) -> str:
    """With a JSON file that envbuilder wrote, and that someone has since changed or mistaken."""
    if isinstance(error, ValidationError):
        return first_problem(error)
    if isinstance(error, ValueError):
        return f"it is not valid JSON ({error})"
    return f"it lacks {error}" if isinstance(error, KeyError) else "it has another shape"


def read_plan(path: Path) -> list[Result]:
    """The rows that `matrix list --json` printed, each as a result that any real one replaces."""
    missing = (RowFailure("", "No job left a result for this row."),)
    try:
        rows = json.loads(read_text(path, limit=16 * MEBIBYTE))
        if not isinstance(rows, list):
            raise TypeError
        stacks = [{name: row[name] for name in Stack.model_fields if name in row} for row in rows]
        return [
            Result(str(row["id"]), "missing", "", Stack(**stack), missing, str(row.get("command", "")))
            for row, stack in zip(rows, stacks, strict=True)
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} is not what `matrix list --json` prints: {what_is_wrong(error)}.") from None
