"""From one package of uv's answer, the single file that the environment will use."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename

from envbuilder.inside.arch import MACHINE
from envbuilder.lock.model import PythonPackage
from envbuilder.matrix.versions import key
from envbuilder.sources.download import download
from envbuilder.sources.mirrors import public
from envbuilder.sources.uv_tool import PylockTable, Resolver
from envbuilder.support.errors import BadInput, Refused

_LEGACY_PLATFORMS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@functools.cache
def _selector(python: str, glibc: str) -> Callable[..., Iterator[PylockTable]]:
    """Gives the wheels that the environment accepts, best first, as pip would rank them there."""
    version = tuple(map(int, python.split(".")[:2]))
    interpreter = "cp{}{}".format(*version)
    platforms = [
        f"{name}_{MACHINE}"
        for minor in range(int(glibc.split(".")[1]), 4, -1)
        for name in (f"manylinux_2_{minor}", _LEGACY_PLATFORMS.get(minor))
        if name
    ] + [f"linux_{MACHINE}"]
    accepted = [
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return tags.create_compatible_tags_selector(accepted)


def address(file: PylockTable) -> str:
    return str(file.get("url") or Path(file["path"]).absolute().as_uri())


def _filename(file: PylockTable) -> str:
    return str(file.get("name") or unquote(PurePosixPath(urlsplit(address(file)).path).name))


def _best_wheel(entry: PylockTable, resolver: Resolver, pinned: Collection[str] = ()) -> PylockTable | None:
    """One for the resolver's glibc, or else for the oldest glibc that has one."""
    wheels = {_filename(wheel): wheel for wheel in entry.get("wheels", [])}
    names = [name for name in wheels if name in pinned] or list(wheels)
    names.sort(key=lambda name: (parse_wheel_filename(name)[2], name), reverse=True)  # the last build first
    for glibc in sorted(
        {resolver.glibc, *(max(_glibc(name), resolver.glibc, key=key) for name in names)}, key=key
    ):
        tagged = ((wheels[name], parse_wheel_filename(name)[3]) for name in names)
        if wheel := next(_selector(resolver.python, glibc)(tagged), None):
            return wheel
    return None


def has_wheel(entry: PylockTable, resolver: Resolver) -> bool:
    return _best_wheel(entry, resolver) is not None


def _glibc(filename: str) -> str:
    minors = re.findall(rf"manylinux_2_(\d+)_{MACHINE}", filename)
    return f"2.{min(map(int, minors))}" if minors and not re.search(r"manylinux\d", filename) else "2.0"


def glibc_floor(packages: Collection[PythonPackage], usual: str) -> tuple[str, list[str]]:
    """The glibc that these files need and the packages that need it, if that is newer than usual."""
    floor = max((_glibc(package.filename) for package in packages), key=key, default=usual)
    needing = [package.name for package in packages if _glibc(package.filename) == floor]
    return (floor, needing) if key(floor) > key(usual) else ("", [])


def _best_file(entry: PylockTable, resolver: Resolver, pinned: Collection[str]) -> PylockTable:
    file = _best_wheel(entry, resolver, pinned) or entry.get("sdist") or entry.get("archive")
    if "directory" in entry:
        raise BadInput(
            f"{entry['name']} is a local folder, which a lock cannot pin.",
            hint="Give a git URL, a wheel or an sdist, or `pip install -e` it afterwards.",
        )
    if not file:
        raise Refused(f"{entry['name']} {entry.get('version')} has no file for Python {resolver.python}.")
    return file


def package_of(
    entry: PylockTable, resolver: Resolver, pinned: Collection[str] = ()
) -> tuple[PythonPackage, str]:
    """The package, and its address with any token still in it, for downloading."""
    name, version = entry["name"], entry["version"]
    if vcs := entry.get("vcs"):
        package = PythonPackage(
            name=name,
            version=version,
            filename=f"{name}-{version}.git",
            sha256=vcs["commit-id"],
            url=public(address(vcs)),
            subdirectory=vcs.get("subdirectory"),
            source="git",
        )
        return package, package.url
    file = _best_file(entry, resolver, pinned)
    url, filename = address(file), _filename(file)
    if "archive" in entry and urlsplit(url).query:
        raise BadInput(
            f"The address of {name} has a query string, which may hold a credential and so cannot be locked.",
            hint="Give an address without one, or download the file and give its path.",
        )
    sha256 = (
        file.get("hashes", {}).get("sha256") or download(url, filename, None, resolver.sources).parent.name
    )
    package = PythonPackage(
        name=name,
        version=version,
        filename=filename,
        sha256=sha256,
        url=public(url),
        size=file.get("size"),
        subdirectory=file.get("subdirectory"),
        source="url" if "archive" in entry else "pypi",
    )
    return package, url
