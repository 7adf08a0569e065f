"""A row's pins: the name and SHA-256 of each file that was checked, in sha256sum's format."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from envbuilder.lock.model import Lock
from envbuilder.support.errors import BadInput, Refused, Unavailable
from envbuilder.support.files import read_text
from envbuilder.support.paths import matrices_dir

_CONDA_SUFFIXES = (".conda", ".tar.bz2")


@dataclass(frozen=True)
class Pins:
    hashes: dict[str, str]  # by file name; empty for a stack that has no pins

    @property
    def conda(self) -> list[str]:
        return [name for name in self.hashes if name.endswith(_CONDA_SUFFIXES)]

    @property
    def python(self) -> list[str]:
        return [name for name in self.hashes if not name.endswith(_CONDA_SUFFIXES)]

    def verify(self, lock: Lock) -> None:
        """Extras may move a shared package to another version. Nothing may swap a pinned file."""
        found = {package.filename: package.sha256 for package in lock.packages}
        for name, sha256 in self.hashes.items():
            if found.get(name, sha256) != sha256:
                raise Refused(
                    f"The mirror's {name} has SHA-256 {found[name]}, but the row was checked with {sha256}."
                )


def require_listed(missing: Collection[str], stack_id: str) -> None:
    if missing:
        raise Unavailable(
            f"The mirror lacks files that {stack_id} was checked with: {', '.join(sorted(missing))}.",
            hint="Have the mirror add them, or pass --no-pins to take the nearest that it has.",
        )


def pins_path(stack_id: str, matrices: Path | None = None) -> Path:
    return (matrices or matrices_dir()) / "pins" / f"{stack_id}.txt"


def read_pins(stack_id: str) -> Pins:
    path = pins_path(stack_id)
    rows = [line.split() for line in read_text(path).splitlines() if line.strip()] if path.exists() else []
    if any(len(row) != 2 for row in rows):
        raise BadInput(f"{path}: each line must be a SHA-256 and a file name.")
    return Pins({name: sha256 for sha256, name in rows})


def format_pins(lock: Lock) -> str:
    return "".join(f"{package.sha256}  {package.filename}\n" for package in lock.packages)
