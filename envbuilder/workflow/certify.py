"""`certify`: find the target, run the checks, and keep the folder's certificate true to the latest run."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from envbuilder import host
from envbuilder.certificate.evidence import best_level, meets
from envbuilder.certificate.levels import ACROSS_NODES
from envbuilder.certificate.model import Certificate
from envbuilder.certify import plan, targets
from envbuilder.inside import layout
from envbuilder.install import preflight
from envbuilder.support import cache
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.options import StackFlags

if TYPE_CHECKING:
    from envbuilder.certify.nodes.hosts import Hosts

_KINDS = "Give a folder that `envbuilder make` made, a Python interpreter, docker://REF or a .sif file."


@dataclass(frozen=True)
class CertifyOptions:
    target: str
    out: Path | None = None
    quick: bool = False
    only: Sequence[str] = ()
    scripts: Sequence[Path] = ()
    time_limit: int | None = None
    junit: Path | None = None
    nodes: int | None = None
    salloc: Sequence[str] = ()
    hostfile: Path | None = None


@dataclass(frozen=True)
class Checked:
    certificate: Certificate
    logs: Path
    expected: str | None  # the level that a full run on this host should earn
    remedy: str | None = None  # for an interpreter that failed, the command that makes a working one


def certify(options: CertifyOptions, reporter: Reporter) -> Checked:
    from envbuilder.certify import suite

    only = [name.strip().lower() for group in options.only for name in group.split(",")]
    partial = options.quick or bool(only)
    target, made = locate(options.target)
    if made and made.is_project and not partial:
        options = replace(
            options, scripts=(*StackFlags(made.root).settings.get("check", ()), *options.scripts)
        )
    best, across = best_level(host.describe(host.hardware())), bool(options.nodes or options.hostfile)
    # Refuse bad input before the last certificate is withdrawn.
    _check_node_flags(options, only, target, made)
    local = [name for name in only if name not in ACROSS_NODES]
    plan.choose(
        gpu=across or best == "certified", locked=bool(target.lock), only=local, scripts=options.scripts
    )
    if options.junit and options.junit.is_dir():
        raise BadInput(f"--junit takes a file, and {options.junit} is a folder.")
    preflight.check_surroundings()
    out = Folder(options.out) if options.out else made
    if made and not options.out and not os.access(made.path, os.W_OK):
        reporter.say(
            f"note: you cannot write to {made.path}, so its certificate stays. --out DIR saves the new one."
        )
        out = None
    with contextlib.ExitStack() as held:
        hosts = held.enter_context(_hosts(options, reporter)) if across else None
        if made and out and out.path == made.path:
            out = None if partial else made
            if out:
                held.enter_context(made.exclusive(reporter))
                target, _ = locate(options.target)  # a make that was waited for may have replaced it
        if out:
            out.withdraw_certificate()
        if options.junit and options.junit.is_file():
            options.junit.unlink()
        logs = out.logs if out else Path(tempfile.mkdtemp(prefix="certify-", dir=cache.part("logs")))
        run = functools.partial(suite.certify, target, quick=options.quick)
        if hosts and made and target.lock:
            from envbuilder.certify.nodes.run import certify as across_nodes

            run = functools.partial(
                across_nodes, hosts, Path(options.target).expanduser().absolute(), made.env, target.lock
            )
        certificate = run(
            reporter=reporter,
            logs=logs,
            scripts=options.scripts,
            only=only,
            time_limit=options.time_limit,
        )
        if out:
            out.save_certificate(certificate)
    broken = certificate.level == "failed" and target.subject.kind == "interpreter"
    remedy = f"envbuilder make --from {shlex.quote(os.path.expanduser(options.target))}" if broken else None
    return Checked(certificate, logs, None if partial else best_level(certificate.host), remedy)


def _check_node_flags(
    options: CertifyOptions, only: Sequence[str], target: targets.Target, made: Folder | None
) -> None:
    across = bool(options.nodes or options.hostfile)
    problems = {
        "Give --nodes or --hostfile, not both.": options.nodes and options.hostfile,
        "--salloc goes with --nodes.": options.salloc and not options.nodes,
        "The checks across nodes need --nodes or --hostfile.": not across and set(only) & set(ACROSS_NODES),
        "--quick is for one machine. Across nodes, try --only node-network.": across and options.quick,
        "--nodes and --hostfile take a folder with an environment, from `make` or from a pack.": across
        and not (made and target.subject.kind == "environment"),
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise BadInput(found[0])


def _hosts(options: CertifyOptions, reporter: Reporter) -> "contextlib.AbstractContextManager[Hosts]":
    from envbuilder.certify.nodes import hosts

    if options.hostfile:
        return contextlib.nullcontext(hosts.over_ssh(options.hostfile))
    return hosts.over_srun(options.nodes or 0, options.salloc, reporter)


def shortfall(certificate: Certificate, required: str | None) -> str | None:
    """Why a run whose checks all passed is still not enough."""
    if not required or certificate.level == "failed" or meets(certificate.level, required):
        return None
    why = "this host has no GPU" if certificate.scope == "full" else "only a full run earns a level"
    return f"{required} is required, and the level is {certificate.level}: {why}."


def locate(text: str) -> tuple[targets.Target, Folder | None]:
    """The target, and the made folder that holds its certificate, if it has one."""
    if text.startswith("docker://") or text.lower().endswith(".sif"):
        from envbuilder.certify.containers import container

        return container(text), None
    path = Path(os.path.expanduser(text))
    if text and not os.path.lexists(path) and "/" not in text and (program := shutil.which(text)):
        path = Path(program)
    if not text or not path.exists():
        raise BadInput(f"{text or 'An empty TARGET'} does not exist.", hint=_KINDS)
    if not path.is_dir():
        if not re.match(r"python|pypy", path.name) and not os.access(path, os.X_OK):
            raise BadInput(f"{path} is not a Python interpreter.", hint=_KINDS)
        return targets.interpreter(path), None
    if (folder := Folder(path)).lock_file.is_file():
        if not (folder.env / "bin").is_dir():
            from envbuilder.certify.containers import made_image

            if found := made_image(folder.path):
                return found, folder
            raise BadInput(f"{path} has a lock and no environment.", hint=f"Run: {folder.make_command}")
        return _made(folder.env, folder.lock_file), folder
    if (own_lock := path / layout.LOCK).is_file():
        return _made(path, own_lock), None
    for name in ("python", "python3"):
        if (path / "bin" / name).exists():
            return targets.interpreter(path / "bin" / name), None
    raise BadInput(f"{path} holds neither conda-lock.yml nor bin/python.", hint=_KINDS)


def _made(prefix: Path, lock_file: Path) -> targets.Target:
    from envbuilder.lock.file import read_lock

    return targets.environment(prefix, read_lock(lock_file))
