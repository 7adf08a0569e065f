"""What can be checked, and how to start Python there."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from envbuilder.certificate.model import Subject
from envbuilder.inside.activation import activated
from envbuilder.lock.model import Lock
from envbuilder.support.errors import BadInput


@dataclass(frozen=True)
class Launch:
    command: Sequence[str | Path]
    env: Mapping[str, str]


class Target(Protocol):
    @property
    def subject(self) -> Subject: ...

    @property
    def lock(self) -> Lock | None: ...

    def python(
        self, arguments: Sequence[str], *, folders: Sequence[Path], variables: Mapping[str, str]
    ) -> Launch:
        """The command that runs the target's Python with these arguments, and these variables set.

        Each folder must be visible there under its own path, and the first one writable. On a host with a
        GPU, the GPU must be visible too.
        """


@dataclass(frozen=True)
class _Local:
    subject: Subject
    lock: Lock | None
    executable: Path
    env: Mapping[str, str]

    def python(
        self, arguments: Sequence[str], *, folders: Sequence[Path], variables: Mapping[str, str]
    ) -> Launch:
        return Launch([self.executable, *arguments], {**self.env, **variables})


def python_path() -> dict[str, str]:
    """The user's, with absolute paths: the checks run in folders of their own."""
    given = os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, given.split(os.pathsep)))} if given else {}


def environment(prefix: Path, lock: Lock) -> Target:
    """An environment that envbuilder made, activated."""
    prefix = prefix.resolve()
    ambient = {**os.environ, **python_path()}  # all of it, as `run` does
    return _Local(Subject(kind="environment"), lock, prefix / "bin" / "python", activated(prefix, ambient))


def interpreter(python: Path) -> Target:
    """Any Python, as the caller's shell would run it. Nothing is written into it."""
    python = python.absolute()  # not resolved: a virtual environment's python is a link
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise BadInput(f"{python} is not a program that can be run.")
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    env = {**os.environ, **python_path(), "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return _Local(Subject(kind="interpreter"), None, python, env)
