"""What a sweep is asked to do, what it keeps from an earlier one, and what it records in a matrix."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.evidence import is_about, is_current, meets
from envbuilder.certificate.model import Certificate
from envbuilder.certify.plan import check_scripts
from envbuilder.install.preflight import check_prefix
from envbuilder.lock.file import read_lock
from envbuilder.lock.ops import load_ops
from envbuilder.lock.pins import format_pins, pins_path, read_pins
from envbuilder.matrix import Extras, Matrix
from envbuilder.support.errors import BadInput, EnvbuilderError
from envbuilder.support.files import read_text, write_text
from envbuilder.support.progress import Reporter, Step
from envbuilder.sweep.rows import SweepRow
from envbuilder.sweep.state import RowFolder, RowStatus, State
from envbuilder.workflow.folder import Folder


@dataclass(frozen=True)
class Sweep:
    matrix: Matrix
    rows: Sequence[SweepRow]
    out: Path
    again: bool = False
    use_pins: bool = True
    scripts: Sequence[Path] = ()
    record: Path | None = None
    cache_limit: float = float("inf")  # bytes

    def folder(self, row: SweepRow) -> RowFolder:
        return RowFolder(self.out / row.id)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {row.id: number for number, row in enumerate(self.rows, 1)}

    def title(self, row: SweepRow) -> str:
        return f"[{self._numbers[row.id]}/{len(self.rows)}] {row.id}"

    def planned(self, row: SweepRow) -> RowStatus:
        asked = (row.stack, row.extras, self.matrix.specs(row.stack))
        pins = sorted(read_pins(row.stack.id).hashes.items())
        solved_freely = row.extras != Extras() and not self.use_pins  # which its lock does not show
        text = repr([*(part.model_dump_json() for part in asked), pins, solved_freely]).encode()
        inputs = hashlib.sha256(b"\0".join([text, *(script.read_bytes() for script in self.scripts)]))
        return RowStatus(id=row.id, stack=row.stack, command=row.command, inputs=inputs.hexdigest())

    def claim(self) -> None:
        """Refuse bad input before any work, and write down every row, so that none can go missing."""
        check_scripts(self.scripts)
        if self.record:
            _refuse_unrecordable(self.rows, self.record)
        for row in self.rows:
            check_prefix(Folder(self.out / row.id).next_prefix)
        for row in self.rows:
            self.folder(row).claim(self.planned(row))

    @property
    def check_flags(self) -> list[str]:
        return [flag for script in self.scripts for flag in ("--check", str(script.absolute()))]

    def make(self, row: SweepRow) -> list[str]:
        pins = [] if self.use_pins else ["--no-pins"]
        update = [] if "--locked" in row.flags else ["--update"]
        return ["make", *row.flags, "--out", str(self.out / row.id), *update, *pins]

    def kept_certificate(self, row: SweepRow) -> Certificate | None:
        """The certificate of an earlier run, if it is for the row as it is today. It needs no network."""
        folder = self.folder(row)
        status = folder.status()
        if self.again or status.state != "checked" or status.inputs != self.planned(row).inputs:
            return None
        try:
            found, lock = folder.certificate(), read_lock(folder.lock_file)
        except EnvbuilderError:
            return None
        pinned = read_pins(row.stack.id).hashes if self.use_pins and row.extras == Extras() else {}
        if pinned and pinned != {package.filename: package.sha256 for package in lock.packages}:
            return None
        same_ops = lock.ops == load_ops().settings(lock.stack, (), native=False)
        return found if found and same_ops and is_current(found, lock.digest) else None

    @contextlib.contextmanager
    def working_on(self, row: SweepRow, state: State, reporter: Reporter) -> Iterator[Step]:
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

    def record_row(self, row: SweepRow, reporter: Reporter) -> None:
        if not self.record:
            return
        folder = self.folder(row)
        if (status := folder.status()).inputs != self.planned(row).inputs:
            reporter.say(f"note: {row.id} was changed since it was built, so it is not recorded")
        elif _record(folder, self.record, reporter):  # its own pins do not outdate it
            folder.write(status.model_copy(update={"inputs": self.planned(row).inputs}))


def _refuse_unrecordable(rows: Sequence[SweepRow], matrices: Path) -> None:
    if not (matrices / "stacks.toml").is_file():
        raise BadInput(f"--record takes a matrix's folder, and {matrices} has no stacks.toml.")
    for row in rows:
        if row.id != row.stack.id or row.extras != Extras():
            raise BadInput(
                f"{row.id} has extras or GPUs of its own, and pins are those of a stack alone.",
                hint="Leave out --record, or --matrix.",
            )


def _gpu_slug(certificate: Certificate) -> str:
    names = "-".join(sorted({gpu.name for gpu in certificate.tested_gpus or certificate.host.gpus}))
    slug = re.sub(r"[^a-z0-9]+", "-", names.lower()).strip("-")
    return slug or ("unknown-gpu" if certificate.host.gpu_present else "no-gpu")


def _record(folder: RowFolder, matrices: Path, reporter: Reporter) -> bool:
    certificate = folder.certificate() if folder.status().state == "checked" else None
    if not (certificate and is_about(certificate)):
        reporter.say(
            f"note: {folder.id} has no certificate that counts, so {matrices} keeps what it had for it"
        )
        return False
    lock = read_lock(folder.lock_file)
    pins, path = format_pins(lock), pins_path(lock.stack.id, matrices)
    results = matrices / "results" / lock.stack.id
    mine = results / f"{_gpu_slug(certificate)}.json"
    if path.exists() and set(read_text(path).split()) != set(pins.split()):
        for other in results.glob("*.json"):
            other.unlink()
            if other != mine:
                reporter.say(f"note: removed {other}, which was for the files that were pinned before")
    write_text(path, pins)
    write_text(mine, certificate.to_json())
    return True
