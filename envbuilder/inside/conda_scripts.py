"""Note what conda packages' activation scripts set, such as JAVA_HOME, so that Python needs no shell."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from . import activation

_COMPILERS = re.compile(r"CC|CXX|FC|\w*FLAGS")  # such a script would replace the locked toolchain's settings
_NOT_KEPT = re.compile(r"_.*|.*(?i:backup).*|CONDA_.*|PATH|LD_LIBRARY_PATH|PWD|OLDPWD|SHLVL")


def _after(script: str | Path) -> dict[str, str]:
    command = [shutil.which("bash") or "/bin/sh", "-c", '. "$0" >&2; exec env -0', script]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=120, check=False)
    return dict(pair.partition("=")[::2] for pair in os.fsdecode(done.stdout).split("\0") if pair)


def main(prefix: str) -> None:
    plain, found = _after(os.devnull), {}
    for script in sorted(Path(prefix).glob(f"{activation.CONDA_SCRIPTS}/*.sh")):
        changed = {name: value for name, value in _after(script).items() if plain.get(name) != value}
        if not any(map(_COMPILERS.fullmatch, changed)):
            found.update(changed)
    kept = [name for name in found if name.isidentifier() and not _NOT_KEPT.fullmatch(name)]
    text = "".join(f"{name}={found[name]}\0" for name in kept)
    Path(prefix, activation.CONDA_VARIABLES).write_bytes(os.fsencode(text))
