"""Ask Slurm what became of the tasks of a sweep's arrays."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from envbuilder.support import process
from envbuilder.sweep.state import RowFolder, RowStatus, State

_SECONDS = 60
_MORE_MEMORY = "Ask for more memory, as in --sbatch=--mem=32G."
_ENDINGS: dict[str, tuple[State, str, str]] = {
    "CANCELLED": ("cancelled", "was cancelled", ""),
    "TIMEOUT": ("timed-out", "reached its time limit", "Ask for more with --time."),
    "DEADLINE": ("timed-out", "reached its deadline", ""),
    "OUT_OF_MEMORY": ("killed", "ran out of memory", _MORE_MEMORY),
    "NODE_FAIL": ("killed", "lost its node", ""),
    "BOOT_FAIL": ("killed", "lost its node", ""),
    "PREEMPTED": ("killed", "was preempted", ""),
    "FAILED": ("killed", "ended abruptly", ""),
    "COMPLETED": ("killed", "ended without a result", ""),
}
# What slurmstepd writes into a task's log. It outlasts Slurm's own memory of the task.
_LAST_WORDS = {
    "TIMEOUT": r"\*\*\* JOB .* DUE TO TIME LIMIT",
    "PREEMPTED": r"\*\*\* JOB .* DUE TO PREEMPTION",
    "NODE_FAIL": r"\*\*\* JOB .* DUE TO NODE FAILURE",
    "OUT_OF_MEMORY": r"Detected \d+ oom[-_]kill",
    "CANCELLED": r"\*\*\* JOB .* CANCELLED AT \S+(?: DUE to SIGNAL \w+)? \*\*\*",
}


@dataclass(frozen=True)
class SlurmTask:
    id: str  # as Slurm's commands take it: 4711_3
    state: str
    reason: str = ""


def _ask(command: Sequence[str]) -> dict[str, SlurmTask] | None:
    """By job, as row.json names them. None when Slurm does not answer."""
    if not shutil.which(command[0]):
        return None
    # These would filter or reformat the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    answer = process.run(command, env=env, capture=True, timeout=_SECONDS)
    lines = re.findall(r"(?m)^(envbuilder-\w+)\|(\d+)_(\d+)\|([A-Z_]+)[^|\n]*\|(.*)$", answer.stdout)
    tasks = {f"{name}_{index}": SlurmTask(f"{array}_{index}", *rest) for name, array, index, *rest in lines}
    return tasks if answer.ok else None


def where(clusters: str) -> list[str]:
    """Slurm's commands know nothing of another cluster's jobs unless it is named."""
    return [f"--clusters={clusters}"] if clusters else []


def query(rows: Collection[RowStatus]) -> dict[str, SlurmTask] | None:
    """squeue forgets a task minutes after it ends. sacct remembers, where a site keeps accounts."""
    found: dict[str, SlurmTask] = {}
    for clusters in {row.clusters for row in rows}:
        jobs = [row.job for row in rows if row.clusters == clusters]
        which = [*where(clusters), "--name=" + ",".join(sorted({job.rpartition("_")[0] for job in jobs}))]
        tasks = _ask(
            ["squeue", *which, "--all", "--array", "--states=all", "--noheader", "--format=%j|%i|%T|%r"]
        )
        if tasks is None:
            return None
        if any(job not in tasks for job in jobs):
            options = ["--allocations", "--noheader", "--parsable2", "--starttime=now-14days"]
            found |= _ask(["sacct", *which, *options, "--format=JobName%40,JobID,State,Reason"]) or {}
        found |= tasks
    return found


def _log(folder: RowFolder, job: str) -> str:
    try:
        return folder.task_log(job).read_text("utf-8", "replace")[-20_000:]
    except OSError:
        return ""


def settled(folder: RowFolder, status: RowStatus, tasks: dict[str, SlurmTask] | None) -> RowStatus:
    """What a queued or running row has come to. `status` must have been read after Slurm was asked."""
    task = (tasks or {}).get(status.job)
    if task and task.state not in _ENDINGS:
        why = f" ({task.reason})" if task.reason not in ("", "None") else ""
        return status.model_copy(update={"cause": f"Slurm's task {task.id} is {task.state.lower()}{why}."})
    log = _log(folder, status.job)
    logged = next((state for state, words in _LAST_WORDS.items() if re.search(words, log)), None)
    ending = task.state if task else logged
    if not ending and tasks is None:
        return status.model_copy(update={"cause": "It was handed to Slurm, which cannot be asked from here."})
    state, what, fix = _ENDINGS.get(ending or "", ("killed", "is no longer known to Slurm", ""))
    name = f"Slurm's task {task.id}" if task else "Its Slurm task"
    if status.state == "running" or logged:
        return status.changed(state, f"{name} {what}, before the checks gave a result.", fix)
    said = log.strip().rpartition("\n")[2]
    if ending == "FAILED":
        fix = "The compute nodes must see envbuilder and the sweep's folder, at the same paths."
    return status.changed(
        "never-started", f"{name} {what}, and its checks never started. {said}".strip(), fix
    )
