"""`certify`: find the target, run the checks, and keep the folder's certificate true to the latest run."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envbuilder import host
from envbuilder.certificate.evidence import best_level, meets
from envbuilder.certificate.model import Certificate
from envbuilder.certify import plan, targets
from envbuilder.inside import layout
from envbuilder.support import cache
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder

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


@dataclass(frozen=True)
class Checked:
    certificate: Certificate
    logs: Path
    expected: str | None  # the level that a full run on this host should earn


def certify(options: CertifyOptions, reporter: Reporter) -> Checked:
    from envbuilder.certify import suite

    only = [name.strip().lower() for group in options.only for name in group.split(",")]
    partial = options.quick or bool(only)
    target, made = locate(options.target)
    best = best_level(host.describe(host.hardware()))
    # Refuse bad input before the last certificate is withdrawn.
    plan.choose(gpu=best == "certified", locked=bool(target.lock), only=only, scripts=options.scripts)
    if options.junit and options.junit.is_dir():
        raise BadInput(f"--junit takes a file, and {options.junit} is a folder.")
    out = Folder(options.out) if options.out else made
    with contextlib.ExitStack() as held:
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
        certificate = suite.certify(
            target,
            reporter=reporter,
            logs=logs,
            quick=options.quick,
            scripts=options.scripts,
            only=only,
            time_limit=options.time_limit,
        )
        if out:
            out.save_certificate(certificate)
    return Checked(certificate, logs, None if partial else best)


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
