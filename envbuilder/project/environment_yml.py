"""conda's environment.yml, read into a Project."""

import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envbuilder.project import requirements_txt
from envbuilder.project.facts import project_facts
from envbuilder.project.model import Project
from envbuilder.project.yaml_file import read_yaml
from envbuilder.support.errors import BadInput

# The build string is dropped: it belongs to the channel that the file was exported from.
_SPEC = re.compile(
    r"(?:\S+::)?(?P<name>[a-z0-9_][\w.-]*) ?"
    r"(?P<version>(?:[<>=!~]*[\d*][\w.*+!]*(?:[,|][<>=!~]*[\d*][\w.*+!]*)*)?)(?:[= ](?P<build>[\w.*+]+))?"
)


def _pep440(version: str) -> str:
    """conda's `=1.2` and `1.2` are `==1.2.*`."""
    parts = []
    for part in filter(None, version.split(",")):
        loose = re.fullmatch(r"=?([\d.]*?)\.?\*?", part)
        if not loose:
            parts.append(re.sub(r"^=?(?=\d)", "==", part))
        elif loose[1]:
            parts.append(f"=={loose[1]}.*")
    return ",".join(parts)


def add_dependency(project: Project, text: str, origin: str, *, export: bool) -> None:
    requirements_txt.refuse_credentials(text, origin)
    spec = _SPEC.fullmatch(re.sub(r" ?([<>=!~,|]+) ?", r"\1", " ".join(text[:300].lower().split())))
    if not spec:
        raise BadInput(f"{origin}: {text[:100]!r} is not a conda package with a version.")
    name, version, facts = spec["name"], spec["version"], project_facts().conda
    if name in ("cpuonly", "pytorch-cpu"):
        if name not in project.without:
            raise BadInput(
                f"{origin} asks for {name}, and envbuilder makes CUDA environments.",
                hint=f"Leave it out: --without {name}",
            )
    elif name == "python":
        project.add_spec("python", _pep440(version), origin)
    elif name in facts.names_the_cuda and not (export and name in ("cuda-version", "cuda-nvcc")):
        project.add_spec("cuda", _pep440(version), f"{origin} ({name})")
    elif name in facts.as_wheels or name in facts.renamed:
        name = facts.renamed.get(name, name)
        pin = version.lstrip("=") if export and name == "pip" else ""
        try:
            project.add(Requirement(f"pip=={pin}" if pin else name + _pep440(version)), origin)
        except InvalidRequirement:
            raise BadInput(
                f"{origin}: {name} is taken as a wheel, and pip cannot read {version!r}."
            ) from None
        if name == "torch" and (build := re.search(r"cuda(\d\d)\.?(\d)", spec["build"] or "")):
            project.built_for(f"cu{build[1]}{build[2]}", origin)
    elif facts.provided.fullmatch(name):
        project.leave_out(name, "the stack has its own")
    elif not (export and facts.system.fullmatch(name)):
        version = f" {version}" if version[:1].isdigit() else version if version.strip("=*") else ""
        project.add_conda(name, version, origin, exported=export)


def read_file(project: Project, path: Path) -> None:
    document = read_yaml(path)
    dependencies = document.get("dependencies") if isinstance(document, dict) else None
    if not isinstance(dependencies, list):
        raise BadInput(f"{path} has no list of `dependencies`, so it is not an environment.yml.")
    channels = document.get("channels")
    for channel in channels if isinstance(channels, list) else ():
        if isinstance(channel, str) and not project_facts().conda.usual_channels.fullmatch(channel):
            requirements_txt.refuse_credentials(channel, str(path))
            project.notes.append(
                f"{path}: the channel {channel} is left out. Packages come from conda-forge."
            )
    marks = tuple(f"{name}=" for name in project_facts().conda.marks_an_export)
    export = any(isinstance(entry, str) and entry.startswith(marks) for entry in dependencies)
    origins, specs = len(project.origins), len(project.specs)
    conda = []
    for entry in filter(None, dependencies):
        lines = entry["pip"] or [] if isinstance(entry, dict) and list(entry) == ["pip"] else None
        if isinstance(entry, str):
            conda.append(entry)
        elif isinstance(lines, list) and all(isinstance(line, str) for line in lines):
            for line in lines:
                requirements_txt.read_line(project, line, f"{path} (pip)", path.parent)
        else:
            raise BadInput(f"{path}: each dependency is a package, or `pip:` with a list of requirements.")
    # pip installs second, so in an export what it lists has replaced conda's copy.
    by_pip = {origin.name for origin in project.origins[origins:]} | {s.field for s in project.specs[specs:]}
    for entry in conda:
        name = re.split(r"[=<> ]", entry)[0]
        if not export or canonicalize_name(project_facts().conda.renamed.get(name, name)) not in by_pip:
            add_dependency(project, entry, str(path), export=export)
