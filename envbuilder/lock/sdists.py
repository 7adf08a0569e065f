"""Source packages: get their files, and read what they need without running them."""

import email
from pathlib import Path

from envbuilder.inside import archives
from envbuilder.lock.model import PythonPackage
from envbuilder.sources.failures import failure
from envbuilder.sources.mirrors import Sources
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused
from envbuilder.support.files import read_toml

_DEFAULT_BUILD_NEEDS = ("setuptools", "wheel")


def unpack(archive: Path, folder: Path, *, metadata_only: bool = False) -> Path:
    try:
        return archives.unpack(archive, folder, metadata_only=metadata_only)
    except archives.ERRORS as error:
        raise Refused(f"Cannot unpack {archive.name}: {error}.") from None


def check_out(package: PythonPackage, folder: Path, sources: Sources, log: Path) -> Path:
    """The locked commit of a git package, with its submodules."""
    environment = {**sources.environment, "GIT_TERMINAL_PROMPT": "0"}
    for step in archives.git_commands(package.url, package.sha256, folder):
        finished = process.run(step, env=environment, log=log, cwd=cache.part("sources"))
        if not finished.ok:
            raise failure(f"checking out {package.name}", finished.output, log)
    return folder


def build_needs(project: Path) -> list[str]:
    settings = project / "pyproject.toml"
    system = read_toml(settings).get("build-system", {}) if settings.is_file() else {}
    return list(system.get("requires", _DEFAULT_BUILD_NEEDS))


def runtime_needs(project: Path) -> list[str]:
    """From PKG-INFO or, where an older setuptools wrote it without them, from the egg-info beside it."""
    info = project / "PKG-INFO"
    listed = email.message_from_bytes(info.read_bytes()).get_all("Requires-Dist") if info.is_file() else None
    if listed:
        return [str(need) for need in listed if "extra ==" not in str(need)]
    needs, marker = [], ""
    for path in [*project.glob("*.egg-info/requires.txt"), *project.glob("*/*.egg-info/requires.txt")][:1]:
        for line in filter(None, map(str.strip, path.read_text("utf-8").splitlines())):
            if line.startswith("["):
                marker = line.strip("[]")  # "extra", ":marker" or "extra:marker"
            elif not marker or marker.startswith(":"):
                needs.append(f"{line}; {marker[1:]}" if marker else line)
    return needs
