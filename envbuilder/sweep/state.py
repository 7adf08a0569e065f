"""A sweep's folder: one folder for each row, whose row.json says how far the row got."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationError

from envbuilder.matrix import Stack
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.files import read_text, write_text
from envbuilder.support.record import Record, first_problem
from envbuilder.workflow.folder import Folder

NAME = "row.json"
ENDED = "slurm.json"
SCHEMA = 1
DATE = "%Y-%m-%dT%H:%M:%SZ"

State = Literal[
    "planned",
    "building",
    "built",
    "queued",
    "running",
    "checked",  # the only state in which the folder's certificate counts
    "error",
    "unfit",
    "interrupted",
    "killed",
    "timed-out",
    "cancelled",
    "never-started",
]
RowId = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


def now() -> str:
    return time.strftime(DATE, time.gmtime())


class RowStatus(Record):
    """A stored format: a report reads those that older sweeps wrote."""

    model_config = ConfigDict(populate_by_name=True)

    schema_version: Literal[1] = Field(alias="schema", default=1)
    id: RowId
    stack: Stack
    command: str  # makes this row by hand
    inputs: str = ""  # a hash of what the solvers were asked for
    state: State = "planned"
    date: str = Field(default_factory=now)
    cause: str = ""
    fix: str = ""
    job: Annotated[str, Field(pattern=r"^(envbuilder-[0-9a-f]+_[0-9]+)?$")] = (
        ""  # a Slurm array's name, and task
    )
    clusters: Annotated[str, Field(pattern=r"^[\w.,-]*$")] = (
        ""  # where that array is, if not on the default one
    )

    @property
    def in_slurm(self) -> bool:
        return bool(self.job) and self.state in ("queued", "running")

    def changed(self, state: State, cause: str = "", fix: str = "") -> "RowStatus":
        return self.model_copy(update={"state": state, "date": now(), "cause": cause, "fix": fix})

    def to_json(self) -> str:
        return (
            self.model_dump_json(by_alias=True, indent=2, exclude=None if self.clusters else {"clusters"})
            + "\n"
        )


def read_status(path: Path) -> RowStatus:
    try:
        document = json.loads(read_text(path))
        if isinstance(document, dict) and document.get("schema", SCHEMA) != SCHEMA:
            raise BadInput(f"{path} is from a newer envbuilder.", hint="Upgrade envbuilder.")
        return RowStatus.model_validate(document)
    except ValidationError as error:
        raise BadInput(f"{path} is not a sweep's record of a row: {first_problem(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None


class RowFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.id = path.name

    def claim(self, planned: RowStatus) -> None:
        """A sweep deletes environments, so it takes over no folder that it did not start."""
        if (self.path / NAME).exists():
            self.status()
        elif os.path.lexists(self.path) and (not self.path.is_dir() or any(self.path.glob("[!.]*"))):
            raise BadInput(f"{self.path} was not written by a sweep.", hint="Choose another --out.")
        else:
            self.write(planned)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            guard = FileLock(self.path / ".sweep.lock").acquire(timeout=0)
        except Timeout:
            raise Unavailable(
                f"Another sweep is working on {self.path}.", hint="Let it finish, or choose another --out."
            ) from None
        with guard:
            yield

    def status(self) -> RowStatus:
        status = read_status(self.path / NAME)
        if status.in_slurm and (self.path / ENDED).exists():
            ended = read_status(self.path / ENDED)
            return ended if ended.job == status.job else status
        return status

    def write(self, status: RowStatus) -> None:
        write_text(self.path / NAME, status.to_json())

    def end_task(self, ended: RowStatus) -> None:
        """Kept beside row.json: over NFS, a task's own result can arrive after Slurm says that it ended."""
        write_text(self.path / ENDED, ended.to_json())

    def task_log(self, job: str) -> Path:
        return self.path.parent / "slurm" / f"{job}.log"

    def begin(self, planned: RowStatus, state: State) -> None:
        """The status goes first, so that no crash leaves an older pass in place of this run's result."""
        self.write(planned.changed(state))
        self.withdraw_certificate()

    def note(self, state: State, cause: str = "", fix: str = "") -> None:
        self.write(self.status().changed(state, cause, fix))

    def outcome(self) -> str:
        """The level, or else the state."""
        state = self.status().state
        certificate = self.certificate() if state == "checked" else None
        return certificate.level if certificate else state
