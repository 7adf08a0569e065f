"""Sweep on Slurm: build here, where the network is, and check in a job array that needs none."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.evidence import meets
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter
from envbuilder.support.templates import render
from envbuilder.sweep import child, tasks
from envbuilder.sweep.cache_limit import CacheLimit
from envbuilder.sweep.plan import Sweep
from envbuilder.sweep.rows import SweepRow
from envbuilder.sweep.state import RowFolder

_SBATCH_SECONDS = 300
_LONGEST_PAUSE = 30.0  # between questions to a controller that others share
_PATIENCE = 1800.0  # with a controller that does not answer
_LATE_FILE_SECONDS = 90.0  # NFS may show a replaced file's old content for a minute


@dataclass(frozen=True)
class SlurmOptions:
    partition: str | None = None
    gpus: str | None = None  # "1" or "h100:2", for each task
    time: str | None = None
    account: str | None = None
    more: Sequence[str] = ()
    batch: int = 10
    wait: bool = True

    @property
    def options(self) -> list[str]:
        gres = f"gpu:{self.gpus}" if self.gpus not in (None, "0") else None
        named = {"partition": self.partition, "gres": gres, "time": self.time, "account": self.account}
        own = [f"--{name}={value}" for name, value in named.items() if value]
        return ["--nodes=1", "--ntasks=1", *own, *self.more]

    @property
    def clusters(self) -> str:
        named = [
            match[1] for word in self.more if (match := re.fullmatch(r"(?:--clusters?=|-M *)(.+)", word))
        ]
        return (
            named[-1] if named else os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
        )

    @property
    def level(self) -> str:
        """The best that a task can earn."""
        asks = any(option.startswith(("--gres=gpu", "--gpus", "-G")) for option in self.options)
        return "certified" if asks else "compiled"


def _sbatch(arguments: Sequence[str]) -> process.Finished:
    env = {name: value for name, value in child.child_environment().items() if name != "SBATCH_WAIT"}
    return process.run(["sbatch", *arguments], env=env, capture=True, timeout=_SBATCH_SECONDS)


def _refusal(answer: process.Finished) -> str:
    return " ".join(answer.output.split()) or "sbatch did not answer."


def _try_out(cluster: SlurmOptions) -> None:
    """A wrong partition is found now, not after hours of building."""
    if stray := [option for option in cluster.more if not option.startswith("-")]:
        raise BadInput(f"--sbatch takes one whole option, as in --sbatch=--mem=32G, not {stray[0]!r}.")
    if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
        raise Unavailable(
            f"{missing[0]} is not on PATH.", hint="Run this on a node that can submit Slurm jobs."
        )
    answer = _sbatch(["--test-only", *cluster.options, "--array=0", "--wrap=true"])
    if not answer.ok:
        away = answer.timed_out or any(words in answer.output for words in ("contact slurm", "fatal:"))
        raise (Unavailable if away else BadInput)(f"Slurm refuses the job: {_refusal(answer)}")


def _build(sweep: Sweep, row: SweepRow, reporter: Reporter) -> bool:
    folder, built = sweep.folder(row), False
    with folder.held():
        try:
            with sweep.working_on(row, "building", reporter) as step:
                ended = child.call([*sweep.make(row), "--build-only"], folder.logs, step)
                if built := ended.ok:
                    folder.note("built")
                else:
                    child.note_error(folder, ended)
        finally:
            if not built:
                folder.delete_environment()
    return built


def _submit(sweep: Sweep, rows: Sequence[SweepRow], cluster: SlurmOptions, reporter: Reporter) -> None:
    """Rows name their array before it exists, so no task can start, or be lost, without a record."""
    name, folders = f"envbuilder-{os.urandom(5).hex()}", [sweep.folder(row) for row in rows]
    script = sweep.out / "slurm" / f"{name}.sh"
    text = render(
        "slurm/task.sh.j2",
        name=name,
        folders=[folder.path for folder in folders],
        command=process.own_command(),
        flags=sweep.check_flags,
        variables={key: os.environ[key] for key in ("ENVBUILDER_MATRICES_DIR",) if key in os.environ},
    )
    write_text(script, text)
    for index, folder in enumerate(folders):
        task = {"job": f"{name}_{index}", "clusters": cluster.clusters}
        folder.write(folder.status().changed("queued").model_copy(update=task))
    log = script.with_name(f"{name}_%a.log")
    own = [f"--job-name={name}", f"--array=0-{len(rows) - 1}", f"--output={log}", f"--error={log}"]
    answer = _sbatch([*cluster.options, *own, "--parsable", str(script)])
    if not answer.ok:
        # A busy controller may accept a job and answer too late. Its tasks would find their rows taken back.
        for folder in folders:
            folder.note("never-started", f"Slurm refused the job: {_refusal(answer)}")
            folder.delete_environment()
        raise Unavailable(f"Slurm refused the job: {_refusal(answer)}")
    reporter.say(f"Submitted array {answer.stdout.strip().split(';')[0]} ({name}), with {len(rows)} task(s)")


def _end(folder: RowFolder, known: dict[str, tasks.SlurmTask]) -> bool:
    """Whether Slurm is done with the row. If so, its record says how, and its environment is gone."""
    status, task = folder.status(), known.get(folder.status().job)
    if status.in_slurm:
        status = tasks.settled(folder, status, known)
        if status.in_slurm:
            return False
        folder.end_task(status)
    elif task and task.state in ("RUNNING", "COMPLETING"):
        return False  # it has its result, and is tidying up
    folder.delete_environment()
    return True


def _wait(sweep: Sweep, rows: Sequence[SweepRow], reporter: Reporter) -> None:
    waiting, pause, answered = list(rows), 0.5, time.monotonic()
    first_seen: dict[str, float] = {}
    with reporter.step("Wait for Slurm") as step:
        while waiting:
            time.sleep(pause)
            pause = min(pause * 1.15, _LONGEST_PAUSE)
            known = tasks.query([sweep.folder(row).status() for row in waiting])
            if known is None:
                step.detail = "squeue does not answer"
                if time.monotonic() - answered > _PATIENCE:
                    raise Unavailable("squeue does not answer.", hint="Run this again to go on waiting.")
                continue
            answered = time.monotonic()
            for row in list(waiting):
                folder = sweep.folder(row)
                status = folder.status()
                completed = status.in_slurm and status.job in known and known[status.job].state == "COMPLETED"
                if completed and answered - first_seen.setdefault(row.id, answered) < _LATE_FILE_SECONDS:
                    continue
                if _end(folder, known):
                    waiting.remove(row)
                    reporter.say(f"ended  {sweep.title(row)}: {folder.outcome()}")
                    sweep.record_row(row, reporter)
            step.detail = f"{len(rows) - len(waiting)} of {len(rows)} ended"


def _still_in_slurm(sweep: Sweep) -> list[SweepRow]:
    handed = [row for row in sweep.rows if sweep.folder(row).status().in_slurm]
    known = tasks.query([sweep.folder(row).status() for row in handed])
    if known is None:
        raise Unavailable("squeue does not answer, and rows of this sweep are with Slurm.")
    return [row for row in handed if not _end(sweep.folder(row), known)]


def _passed(sweep: Sweep, row: SweepRow, cluster: SlurmOptions) -> bool:
    found = sweep.kept_certificate(row)
    return found is not None and meets(found.level, cluster.level)


def run(sweep: Sweep, cluster: SlurmOptions, reporter: Reporter) -> None:
    _try_out(cluster)
    sweep.claim()
    if cluster.level != "certified":
        reporter.say("note: no GPU is asked for (--gpus), so rows can reach `compiled` at best")
    limit, out, built = CacheLimit(sweep.cache_limit, reporter), _still_in_slurm(sweep), list[SweepRow]()

    def hand_over() -> None:
        if built:
            _submit(sweep, built, cluster, reporter)
        out.extend(built)
        built.clear()
        if cluster.wait and out:
            _wait(sweep, out, reporter)
            out.clear()

    try:
        for row in [row for row in sweep.rows if row not in out]:
            if _passed(sweep, row, cluster):
                reporter.say(f"kept   {sweep.title(row)}: {sweep.folder(row).outcome()}")
                sweep.record_row(row, reporter)
                continue
            if len(built) + (len(out) if cluster.wait else 0) >= cluster.batch:
                hand_over()
            limit.trim()
            if _build(sweep, row, reporter):
                built.append(row)
        hand_over()
    except KeyboardInterrupt:
        names = {
            " ".join([*tasks.where(status.clusters), f"--name={status.job.rpartition('_')[0]}"])
            for row in sweep.rows
            if (status := sweep.folder(row).status()).in_slurm
        }
        for name in sorted(names):
            reporter.say(f"note: submitted tasks go on. To end them: scancel {name}")
        raise
    limit.trim()


def task(path: Path, job: str, flags: Sequence[str], reporter: Reporter) -> str:
    """On a compute node: check one built row. When told to stop it records nothing, as Slurm knows why."""
    folder = RowFolder(path)
    with folder.held():
        status = folder.status()
        if status.job != job or not status.in_slurm:
            raise BadInput(f"{path} no longer waits for {job}: a later sweep has taken it over.")
        folder.begin(status, "running")
        with reporter.step(f"Check {folder.id}") as step:
            ended = child.call(["certify", str(path), *flags], folder.logs, step)
            if ended.returncode in child.TOLD_TO_STOP:
                raise KeyboardInterrupt
            child.note_checks(folder, ended)
            step.detail = folder.outcome()
        folder.delete_environment()
        return step.detail
