"""What a sweep is asked to do, and what an earlier one has left standing."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.levels import CHECK_SET, meets
from envbuilder.certificate.model import Certificate
from envbuilder.certify.plan import check_scripts
from envbuilder.install.preflight import check_prefix
from envbuilder.lock.file import read_lock
from envbuilder.lock.pins import read_pins
from envbuilder.lock.recipe import load_recipe
from envbuilder.matrix import Matrix
from envbuilder.support.errors import EnvbuilderError
from envbuilder.support.progress import Reporter, Step
from envbuilder.sweep.record import record, refuse_unrecordable
from envbuilder.sweep.rows import Row
from envbuilder.sweep.state import RowFolder, State, Status
from envbuilder.workflow.folder import Folder


@dataclass(frozen=True)
class Sweep:
    matrix: Matrix
    rows: Sequence[Row]
    out: Path
    again: bool = False
    use_pins: bool = True
    scripts: Sequence[Path] = ()
    record: Path | None = None
    cache_limit: float = float("inf")  # bytes

    def folder(self, row: Row) -> RowFolder:
        return RowFolder(self.out / row.id)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {row.id: number for number, row in enumerate(self.rows, 1)}

    def title(self, row: Row) -> str:
        return f"[{self._numbers[row.id]}/{len(self.rows)}] {row.id}"

    def planned(self, row: Row) -> Status:
        asked = (row.stack, row.extras, self.matrix.specs(row.stack))
        text = "".join(part.model_dump_json() for part in asked).encode()
        inputs = hashlib.sha256(b"\0".join([text, *(script.read_bytes() for script in self.scripts)]))
        return Status(id=row.id, stack=row.stack, command=row.command, inputs=inputs.hexdigest())

    def claim(self) -> None:
        """Refuse bad input before any work, and write down every row, so that none can go missing."""
        check_scripts(self.scripts)
        if self.record:
            refuse_unrecordable(self.rows, self.record)
        for row in self.rows:
            check_prefix(Folder(self.out / row.id).next_prefix)
        for row in self.rows:
            self.folder(row).claim(self.planned(row))

    @property
    def check_flags(self) -> list[str]:
        return [flag for script in self.scripts for flag in ("--check", str(script.absolute()))]

    def make(self, row: Row) -> list[str]:
        pins = [] if self.use_pins else ["--no-pins"]
        return ["make", *row.flags, "--out", str(self.out / row.id), "--update", *pins]

    def standing(self, row: Row) -> Certificate | None:
        """The certificate of an earlier run, if it is for the row as it is today. It needs no network."""
        folder = self.folder(row)
        status = folder.status()
        if self.again or status.state != "checked" or status.inputs != self.planned(row).inputs:
            return None
        try:
            found, lock = folder.certificate(), read_lock(folder.lock_file)
            if self.use_pins:
                read_pins(row.stack.id).verify(lock)
        except EnvbuilderError:
            return None
        same_ops = lock.ops == load_recipe().settings(lock.stack, (), native=False)
        current = found and same_ops and (found.check_set, found.lock_digest) == (CHECK_SET, lock.digest)
        return found if current else None

    @contextlib.contextmanager
    def working_on(self, row: Row, state: State, reporter: Reporter) -> Iterator[Step]:
        folder = self.folder(row)
        folder.begin(self.planned(row), state)
        with reporter.step(self.title(row)) as step:
            try:
                yield step
            except KeyboardInterrupt:
                folder.note("interrupted", "The sweep was stopped while it worked on this row.")
                raise
            step.detail = folder.outcome()
            step.failed = step.detail != "built" and not meets(step.detail, "compiled")

    def record_row(self, row: Row, reporter: Reporter) -> None:
        if self.record:
            record(self.folder(row), self.record, reporter)
