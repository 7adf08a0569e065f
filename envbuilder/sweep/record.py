"""Write a sweep's results into a matrix's own pins/ and results/."""

import re
from collections.abc import Sequence
from pathlib import Path

from envbuilder.certificate.model import Certificate
from envbuilder.lock.file import read_lock
from envbuilder.lock.pins import format_pins, pins_path
from envbuilder.matrix import Extras
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text, write_text
from envbuilder.support.progress import Reporter
from envbuilder.sweep.rows import Row
from envbuilder.sweep.state import RowFolder


def refuse_unrecordable(rows: Sequence[Row], matrices: Path) -> None:
    if not (matrices / "stacks.toml").is_file():
        raise BadInput(f"--record takes a matrix's folder, and {matrices} has no stacks.toml.")
    for row in rows:
        if row.id != row.stack.id or row.extras != Extras():
            raise BadInput(
                f"{row.id} has extras or GPUs of its own, and pins are those of a stack alone.",
                hint="Leave out --record, or --matrix.",
            )


def _name(certificate: Certificate) -> str:
    names = "-".join(sorted({gpu.name for gpu in certificate.tested_gpus or certificate.host.gpus}))
    slug = re.sub(r"[^a-z0-9]+", "-", names.lower()).strip("-")
    return slug or ("unknown-gpu" if certificate.host.gpu_present else "no-gpu")


def record(folder: RowFolder, matrices: Path, reporter: Reporter) -> None:
    certificate = folder.certificate() if folder.status().state == "checked" else None
    if not certificate:
        reporter.say(f"note: {folder.id} has no certificate, so {matrices} keeps what it had for it")
        return
    lock = read_lock(folder.lock_file)
    pins, path = format_pins(lock), pins_path(lock.stack.id, matrices)
    results = matrices / "results" / lock.stack.id
    mine = results / f"{_name(certificate)}.json"
    if path.exists() and set(read_text(path).split()) != set(pins.split()):
        for other in results.glob("*.json"):
            other.unlink()
            if other != mine:
                reporter.say(f"note: removed {other}, which was for the files that were pinned before")
    write_text(path, pins)
    write_text(mine, certificate.to_json())
