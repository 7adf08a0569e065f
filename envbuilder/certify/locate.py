"""Turn the TARGET that a user typed into a Target."""

import os
import re
import shutil
from pathlib import Path

from envbuilder.certify import targets
from envbuilder.support.errors import BadInput

_KINDS = "Give a folder that `envbuilder make` made, a Python interpreter, docker://REF or a .sif file."


def locate(text: str) -> tuple[targets.Target, Path | None]:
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
    if (path / "conda-lock.yml").is_file():
        if not (path / "env" / "bin").is_dir():
            from envbuilder.certify.containers import made_image

            if found := made_image(path):
                return found, path
            raise BadInput(f"{path} has a lock and no environment.", hint="Run `envbuilder make` first.")
        return _made(path / "env", path / "conda-lock.yml"), path
    if (own_lock := path / "share" / "envbuilder" / "conda-lock.yml").is_file():
        return _made(path, own_lock), None
    for name in ("python", "python3"):
        if (path / "bin" / name).exists():
            return targets.interpreter(path / "bin" / name), None
    raise BadInput(f"{path} holds neither conda-lock.yml nor bin/python.", hint=_KINDS)


def _made(prefix: Path, lock_file: Path) -> targets.Target:
    from envbuilder.lock.file import read_lock

    return targets.environment(prefix, read_lock(lock_file))
