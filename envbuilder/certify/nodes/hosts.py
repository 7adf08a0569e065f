"""Which nodes to check, and the command that reaches each: ssh for a hostfile, srun for a Slurm allocation."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envbuilder.support import process
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.files import MEBIBYTE, read_text
from envbuilder.support.progress import Reporter

MOST_NODES = 256  # each takes a process and three pipes here
_SLURM_SECONDS = 120
_ALLOCATION_MINUTES = 60
_HOST_LINE = re.compile(r"(?P<name>\w[\w.@-]*)(?:\s+slots\s*=\s*(?P<slots>[1-9][0-9]{0,3}))?", re.IGNORECASE)
_FORWARDED = ("NCCL_", "GLOO_", "UCX_")
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_WORKING_CLUSTER")


@dataclass(frozen=True)
class Node:
    name: str
    slots: int | None = None  # None: a rank for each GPU


@dataclass(frozen=True)
class Hosts:
    nodes: Sequence[Node]
    via: Literal["ssh", "srun"]
    env: Mapping[str, str]  # of ssh or srun
    variables: Mapping[str, str]  # to set on each node
    job: str = ""

    def command(self, node: Node, program: Sequence[str]) -> list[str]:
        if self.via == "srun":
            step = ["--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
            return ["srun", f"--jobid={self.job}", f"--nodelist={node.name}", *step, *program]
        imports = [f"PYTHONPATH={self.env['PYTHONPATH']}"] if "PYTHONPATH" in self.env else []
        options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
        return ["ssh", *options, node.name, shlex.join(["exec", "env", *imports, *program])]

    @property
    def leave_out(self) -> str:
        return "leave it out with Slurm's --exclude" if self.via == "srun" else "take it out of the hostfile"


def _require(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        raise Unavailable(f"{missing[0]} is not on PATH.", hint="Run this where jobs are started.")


def read_hostfile(path: Path) -> list[Node]:
    """DeepSpeed's format: `NAME slots=N` on each line."""
    nodes: dict[str, Node] = {}
    for number, line in enumerate(read_text(path, limit=MEBIBYTE).splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := _HOST_LINE.fullmatch(line)):
            raise BadInput(f"{path}, line {number}: {line[:80]!r} is not `NAME slots=N`, with N from 1.")
        if match["name"].lower() in nodes:
            raise BadInput(f"{path}, line {number}: {match['name']} is listed twice.")
        nodes[match["name"].lower()] = Node(match["name"], int(match["slots"] or 0) or None)
    if not 2 <= len(nodes) <= MOST_NODES:
        raise BadInput(f"{path} names {len(nodes)} node(s), and --hostfile takes 2 to {MOST_NODES}.")
    return list(nodes.values())


def _job_variables() -> dict[str, str]:
    """What DeepSpeed's launcher would hand to each node: the network's settings, and .deepspeed_env."""
    found = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    for folder in (Path.home(), Path()):
        if (path := folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")).is_file():
            for number, line in enumerate(map(str.strip, read_text(path, limit=MEBIBYTE).splitlines()), 1):
                if match := re.fullmatch(r"([A-Za-z_]\w*)\s*=\s*([\"']?)([^\0]*)\2", line):
                    found[match[1]] = match[3]
                elif line and not line.startswith("#"):
                    raise BadInput(f"{path}, line {number}: it is not NAME=value.")
    return found


def over_ssh(hostfile: Path) -> Hosts:
    nodes = read_hostfile(hostfile)
    _require("ssh")
    return Hosts(nodes, "ssh", dict(os.environ), _job_variables())


def _slurm_env() -> dict[str, str]:
    """A step would take a job's own counts of tasks and GPUs for a request. Without them it gets the node's share."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_SLURM_SETTINGS) or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }


def _ask(*command: str) -> list[str]:
    answer = process.run(command, env=_slurm_env(), capture=True, timeout=_SLURM_SECONDS)
    if not answer.ok:
        raise Unavailable(f"{command[0]} failed: {' '.join(answer.output.split()) or 'it did not answer'}")
    return answer.stdout.split()


@contextlib.contextmanager
def _allocation(count: int, options: Sequence[str], reporter: Reporter) -> Iterator[list[str]]:
    """The job's id and nodes. It lasts until its stdin closes, so it ends with this process, however that ends."""
    name = f"envbuilder-{os.urandom(5).hex()}"
    asked = [f"--time={_ALLOCATION_MINUTES}", *options, f"--nodes={count}", f"--job-name={name}", "--no-kill"]
    holder = 'echo "$SLURM_JOB_ID $SLURM_JOB_NODELIST"; exec cat'
    with process.started(["salloc", *asked, "sh", "-c", holder], env=_slurm_env(), reaped=False) as salloc:
        assert salloc.stdout
        assert salloc.stderr
        try:
            with reporter.step(f"Wait for {count} nodes from Slurm"):
                if not (granted := salloc.stdout.readline().split()):
                    raise Unavailable(
                        f"Slurm gives no allocation: {' '.join(salloc.stderr.read().split())}",
                        hint="Name a partition, an account or GPUs, as in --salloc=--partition=gpu.",
                    )
            yield granted
        finally:
            process.run(["scancel", f"--name={name}"], env=_slurm_env(), timeout=_SLURM_SECONDS)


@contextlib.contextmanager
def over_srun(count: int, options: Sequence[str], reporter: Reporter) -> Iterator[Hosts]:
    """The first `count` nodes of the job that this runs in, or else of a job of its own."""
    if stray := [option for option in options if not option.startswith("-")]:
        raise BadInput(f"--salloc takes one whole option, as in --salloc=--mem=32G, not {stray[0]!r}.")
    _require("srun", "salloc", "scontrol", "scancel")
    inside = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST")]
    if all(inside) and options:
        raise BadInput(f"--salloc asks for a new job, and this runs inside job {inside[0]}.")
    job = contextlib.nullcontext(inside) if all(inside) else _allocation(count, options, reporter)
    with job as (job_id, listed):
        names = _ask("scontrol", "show", "hostnames", listed)
        if len(names) < count:
            raise BadInput(f"--nodes asks for {count} nodes, and job {job_id} has {len(names)}.")
        yield Hosts([Node(name) for name in names[:count]], "srun", _slurm_env(), {}, job_id)
