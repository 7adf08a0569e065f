"""Sweep on this machine: one row for each GPU at a time, with bounded disk."""

import functools
import os
from collections import deque
from dataclasses import dataclass

from envbuilder import host
from envbuilder.certificate.evidence import covers
from envbuilder.matrix import Hardware
from envbuilder.support import process
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter
from envbuilder.sweep.cache_limit import CacheLimit
from envbuilder.sweep.child import call, note_checks
from envbuilder.sweep.plan import Sweep
from envbuilder.sweep.rows import SweepRow, has_own_targets


@dataclass(frozen=True)
class Slot:
    """The GPUs that one row at a time has to itself."""

    hardware: Hardware
    variables: dict[str, str]


def slots(hardware: Hardware, gpus_per_row: int) -> list[Slot]:
    count = len(hardware.gpus)
    if gpus_per_row > max(count, 1):
        raise BadInput(f"--gpus asks for {gpus_per_row} GPUs for each row, and this machine has {count}.")
    if count <= gpus_per_row:
        return [Slot(hardware, {})]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(count)))
    order = {} if visible else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    found = []
    for start in range(0, min(count, len(names)) - gpus_per_row + 1, gpus_per_row):
        span = slice(start, start + gpus_per_row)
        # A user's own list need not be in the order in which the GPUs were found.
        own = hardware if visible else hardware.model_copy(update={"gpus": hardware.gpus[span]})
        found.append(Slot(own, {**order, "CUDA_VISIBLE_DEVICES": ",".join(names[span])}))
    return found or [Slot(hardware, {})]


def _make(sweep: Sweep, row: SweepRow, slot: Slot, reporter: Reporter) -> None:
    folder = sweep.folder(row)
    try:
        with sweep.working_on(row, "running", reporter) as step:
            problems = sweep.matrix.problems(row.stack, slot.hardware)
            if "--gpu" not in row.flags and not has_own_targets(sweep.matrix, row.id):
                problems = tuple(
                    problem for problem in problems if problem.rule != "gpu-targets"
                )  # make adds it
            if problems:
                folder.note("unfit", " ".join(problem.message for problem in problems))
            else:
                arguments = [*sweep.make(row), *sweep.check_flags]
                note_checks(folder, call(arguments, folder.logs, step, slot.variables))
    finally:
        folder.delete_environment()


def run(sweep: Sweep, reporter: Reporter, gpus_per_row: int = 1) -> None:
    hardware = host.hardware()
    machine, places = host.describe(hardware), slots(hardware, gpus_per_row)
    sweep.claim()
    waiting = deque(sweep.rows)
    limit = CacheLimit(sweep.cache_limit, reporter)

    def drain(slot: Slot) -> None:
        while True:
            process.checkpoint()
            try:
                row = waiting.popleft()
            except IndexError:
                return
            folder = sweep.folder(row)
            with folder.held():
                if (kept := sweep.kept_certificate(row)) and covers(kept, machine, gpus_per_row):
                    folder.delete_environment()
                    reporter.say(f"kept   {sweep.title(row)}: {folder.outcome()}")
                else:
                    with limit.row():
                        _make(sweep, row, slot, reporter)
                sweep.record_row(row, reporter)

    process.together([functools.partial(drain, slot) for slot in places])
    limit.trim()
