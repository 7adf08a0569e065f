"""Read a project's folder, -r and --with, whatever the format of each file."""

import datetime
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envbuilder.project import pyproject, requirements_txt
from envbuilder.project.model import Project
from envbuilder.support.errors import BadInput

if TYPE_CHECKING:
    from envbuilder.project.interpreter import Interpreter

_LISTS = ("requirements.txt", "environment.yml", "environment.yaml")
_MOST_FOLDERS = 100


def project_files(folder: Path) -> list[Path]:
    """The files of a folder that can say what it needs."""
    return [folder / name for name in (*pyproject.FILES, *_LISTS) if (folder / name).is_file()]


def read_project(
    packages: Iterable[str] = (),
    files: Iterable[Path] = (),
    *,
    folder: Path | None = None,
    extras: Iterable[str] = (),
    groups: Iterable[str] = (),
    overrides: Iterable[str] = (),
    without: Iterable[str] = (),
    as_of: str | None = None,
    interpreter: "Interpreter | None" = None,
) -> Project:
    """`extras` and `groups` are those of the folder, or of a package's file among `files`."""
    replaced = {str(canonicalize_name(found.name)): found for found in map(_override, overrides)}
    project = Project(replaced, _names(without), _date(as_of) if as_of is not None else "")
    extras, groups, files = _names(extras), _names(groups), list(files)
    package_read = False
    if folder is not None:
        package_read = pyproject.read_folder(project, folder, extras, groups, install=None)
        lists = [path for path in project_files(folder) if path.name in _LISTS]
        if not package_read and not lists and not files:
            raise BadInput(
                f"{folder} has no file that says what it needs.",
                hint=f"Looked for {', '.join((*pyproject.FILES, *_LISTS[:2]))}. Name another with -r.",
            )
        files = lists + files
    for path in files:
        if path.suffix.lower() in (".yml", ".yaml"):
            from envbuilder.project import environment_yml  # YAML is slow to import

            environment_yml.read_file(project, path)
        elif path.suffix.lower() == ".toml" or path.name in pyproject.FILES:
            chosen = ((), ()) if package_read and folder is not None else (extras, groups)
            if not pyproject.read_folder(project, path.parent, *chosen, install=False, file=path):
                raise BadInput(f"{path} describes no package and lists no dependencies.")
            package_read = True
        elif path.suffix.lower() in (".lock", ".py", ".cfg"):
            raise BadInput(
                f"{path} is not a file that envbuilder reads.",
                hint="Give the pyproject.toml, or export a requirements.txt with `uv export` or `poetry export`.",
            )
        else:
            requirements_txt.read_file(project, path)
    if (extras or groups) and not package_read:
        raise BadInput("--extra and --group need a pyproject.toml, setup.py or setup.cfg that has them.")
    if interpreter:
        interpreter.add_to(project)
    for package in packages:
        if not package.strip():
            raise BadInput("--with is empty.")
        requirements_txt.read_line(project, package, "--with", Path())
    return finished(project)


def finished(project: Project) -> Project:
    """Read the local folders that were named, and apply the overrides."""
    seen = set()
    for path, extras, origin in project.folders:  # reading one may name more
        if (path.resolve(), extras) not in seen:
            seen.add((path.resolve(), extras))
            if len(seen) > _MOST_FOLDERS:
                raise BadInput(f"{origin} is past the limit of {_MOST_FOLDERS} local folders.")
            if not pyproject.read_folder(project, path, extras, (), install=True):
                project.notes.append(f"{origin}: {path} is left out, since there is no package there.")
    project.folders.clear()
    project.add_overrides()
    for reason, names in project.left_out.items():
        project.notes.append(f"Left out, since {reason}: {', '.join(dict.fromkeys(names))}.")
    project.left_out.clear()
    return project


def standalone(spec: str, folder: Path) -> str:
    """A line of --with that starts with its package's name, and means the same from any folder."""
    project = Project()
    requirements_txt.read_line(project, spec, "--with", folder)
    if project.folders and finished(project).editables:
        local, extras = project.editables[0], "".join(re.findall(r"\[[\w,. -]*\]", spec)[:1])
        return f"{local.name}{extras} @ {Path(local.path).as_uri()}"
    return project.wheels[0] if len(project.wheels) == 1 else spec.strip()


def _names(texts: Iterable[str]) -> Sequence[str]:
    return [canonicalize_name(name.strip()) for text in texts for name in text.split(",") if name.strip()]


def _override(text: str) -> Requirement:
    requirements_txt.refuse_credentials(text, "--override")
    try:
        return Requirement(text.strip()[:2000])
    except InvalidRequirement:
        raise BadInput(
            f"--override {text[:100]!r} is not a requirement.",
            hint="Write NAME==VERSION, or NAME to unpin it.",
        ) from None


def _date(text: str) -> str:
    try:
        return datetime.datetime.strptime(text.strip(), "%Y-%m-%d").date().isoformat()
    except ValueError:
        raise BadInput(f"--as-of {text[:40]!r} is not a date.", hint="Write it as 2024-02-28.") from None
