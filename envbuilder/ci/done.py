"""Which rows need no CI job, because they already have a certificate for their lock on that GPU."""

import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from envbuilder import host
from envbuilder.certificate.evidence import is_current, meets
from envbuilder.lock.model import CondaPackage, Lock, PythonPackage
from envbuilder.lock.ops import load_ops
from envbuilder.lock.pins import read_pins
from envbuilder.matrix import Extras, Gpu, Matrix
from envbuilder.report.merge import merge
from envbuilder.report.results import gather
from envbuilder.support import process
from envbuilder.support.errors import BadInput
from envbuilder.sweep import child
from envbuilder.sweep.rows import Selection, SweepRow


def _pinned_digest(row: SweepRow) -> str | None:
    pins = read_pins(row.stack.id)
    if not pins.hashes or row.extras != Extras():
        return None
    files = {name: {"filename": name, "sha256": sha256} for name, sha256 in pins.hashes.items()}
    return Lock.model_construct(
        stack=row.stack,
        ops=load_ops().settings(row.stack, (), native=False),
        conda=tuple(CondaPackage.model_construct(None, **files[name]) for name in pins.conda),
        python=tuple(PythonPackage.model_construct(None, **files[name]) for name in pins.python),
    ).digest


def _digest(row: SweepRow) -> str | None:
    if pinned := _pinned_digest(row):
        return pinned
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as folder:
        targets = [] if "--gpu" in row.flags else ["--gpu", ",".join(row.stack.gpus)]
        ended = child.call(["lock", *row.flags, *targets, "--out", folder])
    return str(json.loads(ended.stdout)["lock_digest"]) if ended.ok else None


def digests(rows: Sequence[SweepRow]) -> dict[str, str | None]:
    """The digest that each row has today: from its pins, or else by a solve. None where that fails."""
    found = process.together([functools.partial(_digest, row) for row in rows], workers=min(host.cores(), 8))
    return {row.id: digest for row, digest in zip(rows, found, strict=True)}


def _same_gpu(matrix: Matrix, wanted: Gpu, tested: Gpu) -> bool:
    if wanted.name.startswith("sm_"):
        return wanted.capability == tested.capability
    try:
        return wanted == tested or wanted == matrix.parse_gpu(tested.name)
    except BadInput:
        return False


def not_done(selection: Selection, rows: Sequence[SweepRow], paths: Sequence[Path]) -> list[SweepRow]:
    """On the selection's GPUs, or else this host's. With no GPU, a row is done once it is compiled."""
    matrix = selection.matrix
    named = [name for names in selection.request.gpus for name in names.split(",")]
    gpus = [matrix.parse_gpu(name) for name in named] or host.hardware().gpus
    passes = {row.id: row.certificates for row in merge(gather(paths)).rows if row.passed}

    def done(row: SweepRow, digest: str | None = None) -> bool:
        """With no digest, whether any would do."""
        found = [one for one in passes.get(row.id, ()) if is_current(one, digest or one.lock_digest)]
        tested = [gpu for one in found for gpu in one.tested_gpus]
        return bool(found) and all(any(_same_gpu(matrix, gpu, one) for one in tested) for gpu in gpus)

    today = digests([row for row in rows if done(row)])
    return [row for row in rows if not (today.get(row.id) and done(row, today[row.id]))]


def passed(rows: Sequence[SweepRow], paths: Sequence[Path], level: str) -> list[SweepRow]:
    reached = {line.id for line in merge(gather(paths)).rows if meets(line.outcome, level)}
    return [row for row in rows if row.id in reached]
