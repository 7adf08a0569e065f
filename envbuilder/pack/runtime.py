"""The runtime in a pack: a small Python with envbuilder and its installers, for a machine that has none of them.

Its files are pinned in matrices/pack-runtime.txt, so it is the same whichever Python writes the pack.
"""

import io
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.utils import parse_wheel_filename

from envbuilder.inside import layout
from envbuilder.pack.files import PinnedFile, conda_file, fetch
from envbuilder.sources.mirrors import Sources
from envbuilder.sources.uv_tool import Resolver
from envbuilder.support.files import read_text
from envbuilder.support.paths import PACKAGE, matrices_dirs, templates_dir

PINS = "pack-runtime.txt"
PYTHON, MAIN = "bin/python3", "main.py"
_SHARED_TABLES = (
    "ops.toml",
    "layers.toml",
    "rdma.toml",
    "packages/*.toml",
)  # which a site's matrix may lack
_UNUSED = re.compile(
    r"(^|/)(__pycache__|\.[^/]+)/|^(info|include|share|man|ssl|etc|compiler_compat|lib/(pkgconfig|cmake))/|\.(a|pyc|pyi)$"
    r"|^lib/python[\d.]+/(test|idlelib|lib2to3|tkinter|turtledemo|ensurepip|pydoc_data|config-[^/]+)/"
    r"|^lib/libpython"
)


def pins() -> dict[str, str]:
    """SHA-256 by file name. A conda package's name starts with its subdir."""
    lines = read_text(matrices_dirs()[-1] / PINS).splitlines()
    return {name: sha256 for sha256, name in (line.split() for line in lines if not line.startswith("#"))}


def fetch_files(glibc: str, sources: Sources, log: Path) -> list[Path]:
    wanted, python = [], ""
    for name, sha256 in pins().items():
        subdir, _, filename = name.rpartition("/")
        if subdir:
            wanted.append(conda_file(subdir, filename, sha256, sources))
            python = match[1] if (match := re.match(r"python-(\d+\.\d+)", filename)) else python
        else:
            wanted.append(PinnedFile(name, sha256, requirement="{}=={}".format(*parse_wheel_filename(name))))
    return fetch(wanted, Resolver(python, glibc, sources, log))


def _under(folder: Path, top: str) -> Iterator[tuple[str, Path]]:
    for path in folder.rglob("*"):
        if path.is_symlink() or path.is_file():
            yield top + path.relative_to(folder).as_posix(), path


def write(out: Path, files: list[Path], texts: Mapping[str, str], scratch: Path) -> None:
    """As a tar. The packages are only unpacked: installing them would write this machine's paths into them."""
    from rattler.package_streaming import extract, extract_tar_bz2

    for archive in (path for path in files if path.suffix != ".whl"):
        (extract if archive.suffix == ".conda" else extract_tar_bz2)(archive, scratch)
    site = layout.site_packages(scratch)
    for archive in (path for path in files if path.suffix == ".whl"):
        with zipfile.ZipFile(archive) as wheel:
            wheel.extractall(site)
    for script in site.glob("*.data/scripts/*"):
        script.rename(scratch / "bin" / script.name).chmod(0o755)
    members, own = dict(_under(scratch, "")), f"{site.relative_to(scratch).as_posix()}/envbuilder/"
    members.update(pair for pair in _under(PACKAGE, own) if not pair[0].startswith(f"{own}matrices/"))
    members.update(_under(templates_dir(), f"{own}templates/"))
    chosen, shipped = matrices_dirs()
    for folder, patterns in (
        (shipped, _SHARED_TABLES),
        (chosen, (*_SHARED_TABLES, "*.toml", "results/*/*.json")),
    ):
        tables = (path for pattern in patterns for path in folder.glob(pattern))
        members.update({f"{own}matrices/{path.relative_to(folder).as_posix()}": path for path in tables})
    with tarfile.open(out, "w", format=tarfile.GNU_FORMAT) as tar:
        for name in sorted({*texts, *(name for name in members if not _UNUSED.search(name))}):
            entry, path = tarfile.TarInfo(name), members.get(name)
            unpacked = path is not None and path.is_relative_to(scratch)
            if path and unpacked and path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                tar.addfile(entry)
                continue
            data = path.read_bytes() if path else texts[name].encode()
            entry.size, entry.mode = len(data), 0o755 if unpacked and name.startswith("bin/") else 0o644
            tar.addfile(entry, io.BytesIO(data))
    shutil.rmtree(scratch)
