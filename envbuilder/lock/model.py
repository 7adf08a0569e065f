"""A Lock: every file of an environment, and how its ops are built."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field

from envbuilder.matrix.stack import Extras
from envbuilder.support.record import Record
from envbuilder.support.stack import Stack

DIGEST_SCHEME = "v1"
NATIVE = "native"
# Raise this when a change to inside/build/ changes what is built. It is part of the digest.
RECIPE_VERSION = 1
STOCK_RECIPE = 0  # DeepSpeed's own build

Name = Annotated[str, Field(pattern=r"^\w[\w.+!-]*$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class CondaPackage(Record):
    name: Name
    version: Name
    subdir: Name
    filename: Name
    sha256: Sha256
    md5: str
    url: str
    depends: tuple[str, ...] = ()
    size: int | None = None  # of the download, where the source says
    group: Literal["stack", "extras"] = "stack"


class PythonPackage(Record):
    name: Name  # normalised
    version: Name
    filename: Name
    sha256: Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]  # the commit, for git
    url: str
    size: int | None = None
    subdirectory: str | None = None  # where the project is, inside a repository or archive
    # pypi and pytorch files come from the installing machine's own mirror; the others from `url`.
    source: Literal["pypi", "pytorch", "url", "git"] = "pypi"
    # The order in which an image stacks them, from stable to changing.
    group: Literal["nvidia", "torch", "stack", "extras"] = "stack"

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


class OpSettings(Record):
    """The GPU targets are the stack's `gpus`."""

    names: tuple[Name, ...]
    cpu: Name  # a -march value, or "native"
    recipe: int = RECIPE_VERSION


class Asked(Record):
    """The flags that a lock was solved with, so that a later command need not repeat them."""

    project: bool = False  # its local paths are then written relative to the lock
    files: tuple[str, ...] = ()  # of -r, relative to the project, or else to the lock
    packages: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    as_of: str | None = None
    versions: tuple[tuple[str, str], ...] = ()  # a project's --torch, --cuda and the like


class Mend(Record):
    """A version that `make` moved, because the one that it had solved failed."""

    name: Name
    was: Name
    now: Name
    check: str | None = None  # the one that pointed at it; None if it only had to follow another package


class Lock(Record):
    stack: Stack
    extras: Extras
    ops: OpSettings
    conda: tuple[CondaPackage, ...]
    python: tuple[PythonPackage, ...]
    glibc: str = ""  # the oldest that its wheels run on, where that is newer than the matrix's
    as_of: str = ""  # the day that unpinned extras were taken from, whether given or inferred
    asked: Asked = Asked()
    # For each source package among the extras, the locked packages that its build reads.
    build_needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    mended: tuple[Mend, ...] = ()

    @property
    def packages(self) -> tuple[CondaPackage | PythonPackage, ...]:
        return (*self.conda, *self.python)

    @property
    def digest(self) -> str:
        """The same for the same files and op settings, whichever mirror served them."""
        subject = {
            "conda": sorted([package.filename, package.sha256] for package in self.conda),
            "python": sorted([package.filename, package.sha256] for package in self.python),
            "ops": sorted(self.ops.names),
            "gpus": sorted(self.stack.gpus),
            "cpu": self.ops.cpu,
            "recipe": self.ops.recipe,
        }
        text = json.dumps(subject, sort_keys=True, separators=(",", ":"))
        return f"{DIGEST_SCHEME}-sha256:{hashlib.sha256(text.encode()).hexdigest()}"
