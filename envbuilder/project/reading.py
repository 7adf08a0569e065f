"""Read --with and -r, whatever the format of each file."""

from collections.abc import Iterable
from pathlib import Path

from envbuilder.project import requirements_txt
from envbuilder.project.model import Project
from envbuilder.support.errors import BadInput


def read_project(packages: Iterable[str] = (), files: Iterable[Path] = ()) -> Project:
    project = Project()
    for path in files:
        if path.suffix.lower() in (".yml", ".yaml"):
            from envbuilder.project import environment_yml  # YAML is slow to import

            environment_yml.read_file(project, path)
        elif path.suffix.lower() in (".toml", ".lock", ".py", ".cfg"):
            raise BadInput(
                f"{path} is neither a requirements.txt nor an environment.yml.",
                hint="Export one, for example with `uv export` or `poetry export`.",
            )
        else:
            requirements_txt.read_file(project, path)
    for package in packages:
        if not package.strip():
            raise BadInput("--with is empty.")
        requirements_txt.read_line(project, package, "--with", Path())
    return project
