"""matrices/libraries/: for each torch, the newest versions of the training libraries that passed their checks."""

import json
from pathlib import Path

from pydantic import ValidationError

from envbuilder.matrix.packages import load_packages
from envbuilder.matrix.versions import minor
from envbuilder.support.errors import BadInput
from envbuilder.support.files import read_text, write_text
from envbuilder.support.record import Record, first_problem


class FailedSet(Record):
    versions: dict[str, str]  # of the libraries, and of any companion that was moved
    failures: dict[str, str]  # each check's message


class LibrarySet(Record):
    """Written by `envbuilder matrix libraries`."""

    row: str
    date: str
    check_set: int
    gpus: tuple[str, ...]  # those that ran the checks; none for the CPU
    libraries: dict[str, str]
    companions: dict[str, str]  # what the libraries brought with them
    failed: tuple[FailedSet, ...] = ()  # the other sets that were tried


def library_names() -> list[str]:
    return [name for name, package in load_packages().items() if package.library]


def _path(matrices: Path, torch: str) -> Path:
    return matrices / "libraries" / f"torch{minor(torch)}.json"


def read_library_set(matrices: Path, torch: str) -> LibrarySet | None:
    path = _path(matrices, torch)
    try:
        return LibrarySet.model_validate_json(read_text(path)) if path.exists() else None
    except ValidationError as error:
        raise BadInput(f"{path}: {first_problem(error)}.") from None


def write_library_set(matrices: Path, torch: str, found: LibrarySet) -> None:
    write_text(_path(matrices, torch), json.dumps(found.model_dump(mode="json"), indent=2) + "\n")


def recorded_versions(matrices: Path, torch: str) -> dict[str, str]:
    """What unpinned extras get by default."""
    found = read_library_set(matrices, torch)
    return found.companions | found.libraries if found else {}
