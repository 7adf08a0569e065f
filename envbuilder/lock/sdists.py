"""Source packages: get their files, and read what they need without running them."""

import email
import tarfile
import zipfile
from pathlib import Path

from envbuilder.lock.model import PythonPackage
from envbuilder.sources.failures import failure
from envbuilder.sources.mirrors import Sources
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused
from envbuilder.support.files import read_toml

_DEFAULT_BUILD_NEEDS = ("setuptools", "wheel")
_METADATA_FILES = ("PKG-INFO", "pyproject.toml", "requires.txt", "setup.py")


def _metadata(members: list[tarfile.TarInfo]) -> list[tarfile.TarInfo]:
    """The files that say what a package needs. If one is a link, it may lead to any other."""
    named = [member for member in members if member.name.rpartition("/")[2] in _METADATA_FILES]
    return named if named and all(member.isfile() for member in named) else members


def unpack(archive: Path, folder: Path, *, metadata_only: bool = False) -> Path:
    """Returns the top folder of the archive."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                members = _metadata(tar.getmembers()) if metadata_only else tar.getmembers()
                for member in members:
                    plain = member.isfile() or member.isdir()
                    inside = (folder / member.name).resolve().is_relative_to(folder.resolve())
                    if not inside or not (plain or tar.extraction_filter):  # Python before 3.10.12 has none
                        raise tarfile.TarError(f"{member.name} could reach outside the archive")
                tar.extractall(folder, members)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise Refused(f"Cannot unpack {archive.name}: {error}.") from None
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def check_out(package: PythonPackage, folder: Path, sources: Sources, log: Path) -> Path:
    """The locked commit of a git package, with its submodules."""
    environment = {**sources.environment, "GIT_TERMINAL_PROMPT": "0"}
    steps: list[process.Command] = [
        ["git", "clone", "--quiet", "--no-checkout", "--filter=blob:none", "--", package.url, folder],
        ["git", "-C", folder, "fetch", "--quiet", "origin", package.sha256],
        ["git", "-C", folder, "checkout", "--quiet", "--detach", package.sha256],
        ["git", "-C", folder, "submodule", "--quiet", "update", "--init", "--recursive"],
    ]
    for step in steps:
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
