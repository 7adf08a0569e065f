"""Workflow files for GitHub Actions and GitLab."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder.ci.done import digests
from envbuilder.support.cache import PARTS
from envbuilder.support.errors import BadInput
from envbuilder.support.redact import redact
from envbuilder.support.templates import render
from envbuilder.sweep.rows import Selection, refuse_too_many

PYTHON = "3.12"  # runs envbuilder itself. Each row has its own.
_LABEL = re.compile(r"\w[\w .:=/@+-]*")
_CRON = re.compile(r"(?:[\w*/,-]+ ){4}[\w*/,-]+")


@dataclass(frozen=True)
class Workflow:
    selection: Selection
    source: str | None = None  # None: the variable ENVBUILDER_SOURCE, which the CI's settings hold
    level: str = "certified"  # with "compiled", there are no GPU jobs
    cpu_runner: Sequence[str] = ()
    gpu_runner: Sequence[str] = ()
    push: str | None = None
    schedule: str | None = None
    scripts: Sequence[Path] = ()

    @property
    def flags(self) -> list[str]:
        named = [
            ("--source", self.source),
            ("--require", self.level if self.level != "certified" else None),
            ("--cpu-runner", ",".join(self.cpu_runner)),
            ("--gpu-runner", ",".join(self.gpu_runner)),
            ("--push", self.push),
            ("--schedule", self.schedule),
            *(("--check", script) for script in self.scripts),
        ]
        return [*self.selection.flags, *(str(word) for pair in named if pair[1] for word in pair)]


def _refuse_bad(workflow: Workflow) -> None:
    for word in workflow.flags:
        if not word.isprintable() or "${{" in word or "$[[" in word:
            raise BadInput(
                f"{word!r} cannot stand in a workflow, which would read part of it as its own syntax."
            )
        if redact(word) != word:
            raise BadInput(
                f"{word} holds a credential, and a workflow is committed.",
                hint="Leave out --source, and keep the address in a secret named ENVBUILDER_SOURCE.",
            )
    source = workflow.source
    if source is not None and not re.match(r"(?!-)(\.\.?$|.*/|.*\.(whl|tar\.gz)$)", source):
        raise BadInput(
            f"--source takes a path or a URL, not {source!r}: by name, pip would install a stranger's package.",
            hint="For example: --source git+https://example.com/tools/envbuilder.git@v1",
        )
    for path in filter(None, (workflow.selection.project, workflow.selection.matrix_file, *workflow.scripts)):
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(
                f"A job will not find {path}.",
                hint="Run this at the top of the repository, with a path from there.",
            )
        if not (path.is_file() or path is workflow.selection.project):
            raise BadInput(f"{path} does not exist.")
    for label in (*workflow.cpu_runner, *workflow.gpu_runner):
        if not _LABEL.fullmatch(label):
            raise BadInput(f"{label!r} is not a runner's label.")
    if workflow.schedule is not None and not _CRON.fullmatch(workflow.schedule):
        raise BadInput(f"--schedule takes the five fields of a cron line, not {workflow.schedule!r}.")
    if workflow.push is not None and not re.fullmatch(
        r"[\w.-]+(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)+", workflow.push
    ):
        raise BadInput(f"--push takes REGISTRY/NAME with no tag, not {workflow.push!r}.")


def _render(system: str, template: str, workflow: Workflow, **more: object) -> str:
    _refuse_bad(workflow)
    selection = workflow.selection
    checks = [word for script in workflow.scripts for word in ("--check", str(script))]

    def words(flags: Sequence[str]) -> str:
        return "".join(f" {shlex.quote(flag)}" for flag in flags)

    return render(
        f"ci/{template}.yml.j2",
        workflow=workflow,
        again=f"envbuilder matrix ci {system}{words(workflow.flags)}",
        listing=f"envbuilder matrix list{words(selection.flags)}",
        team=words(selection.make_flags),
        checks=words(checks),
        on_gpu=workflow.level == "certified",
        last="certify" if workflow.level == "certified" else "build",
        registry=(workflow.push or "").partition("/")[0],
        built=f"envbuilder-ci/cache/{PARTS['built']}",
        selection_key=hashlib.sha256(shlex.join([workflow.level, *selection.flags]).encode()).hexdigest()[:8],
        python=PYTHON,
        json=json.dumps,
        x=lambda expression: "${{ " + expression + " }}",
        **more,
    )


def generate(system: str, workflow: Workflow, *, jobs: bool = False) -> str:
    """The workflow for "github" or "gitlab". With `jobs`, GitLab's child pipeline."""
    if not (rows := workflow.selection.rows()):
        raise BadInput(f"The shard {workflow.selection.shard} has no rows.")
    if system == "github":
        if jobs:
            raise BadInput("--jobs is for GitLab.")
        refuse_too_many(rows)
    elif jobs:  # a cache's key is fixed before its job starts, so the digests are found here
        keys = {row: (digest or row).replace(":", "-") for row, digest in digests(rows).items()}
        return _render(system, "gitlab-jobs", workflow, rows=rows, keys=keys)
    elif workflow.schedule:
        raise BadInput("GitLab keeps schedules in a project's settings, so --schedule does not apply.")
    return _render(system, system, workflow)
