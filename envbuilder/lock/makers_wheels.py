"""Find a wheel that a package's makers publish outside PyPI, and see whether it would load in this stack."""

import functools
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from packaging.utils import parse_wheel_filename

from envbuilder.inside.arch import MACHINE
from envbuilder.inside.checks import elf, fatbin
from envbuilder.inside.checks.context import Failure
from envbuilder.inside.install import mirrored
from envbuilder.lock.model import PythonPackage
from envbuilder.matrix.prebuilt import cuda_major
from envbuilder.matrix.versions import key
from envbuilder.sources.download import download
from envbuilder.sources.failures import failure
from envbuilder.sources.uv_tool import Resolver, run_uv
from envbuilder.support import cache
from envbuilder.support.errors import Unavailable
from envbuilder.support.stack import Stack


class Unfit(Exception):
    """Why a wheel is not taken, as the rest of a sentence that begins with it."""


@dataclass
class MakersWheels:
    stack: Stack
    torch: PythonPackage
    resolver: Resolver
    glibc: str | None  # the newest that a wheel may need

    def exists(self, url: str) -> bool:
        """Raises Unavailable where the host does not say."""
        url = mirrored(url, self.resolver.sources.github)
        address = urlsplit(url)
        host = address.hostname
        if address.scheme == "file":
            return Path(unquote(address.path)).is_file()
        try:
            with self.resolver.sources.get(url, retries=1) as response:
                if response.ok or response.status_code == 404:
                    return response.ok
                raise Unavailable(f"{host} answers {response.status_code}")
        except requests.RequestException:
            raise Unavailable(f"{host} is out of reach") from None

    def fetch(self, name: str, url: str) -> tuple[PythonPackage, str]:
        """The wheel as a lock holds it, and the glibc that it needs."""
        filename = unquote(url.rpartition("/")[2])
        path = download(url, filename, None, self.resolver.sources)
        try:
            glibc = self._examine(path)
        except (zipfile.BadZipFile, Failure):
            raise Unfit("is damaged") from None
        size = path.stat().st_size
        version = str(parse_wheel_filename(filename)[1])
        facts = {"filename": filename, "sha256": path.parent.name, "url": url, "size": size, "source": "url"}
        return PythonPackage.model_validate({"name": name, "version": version, **facts}), glibc

    def _examine(self, wheel: Path) -> str:
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
            paths = [
                Path(archive.extract(name, scratch)) for name in archive.namelist() if name.endswith(".so")
            ]
            linkages = [elf.linkage(path) for path in paths]
            sources = [cubins for path in paths for cubins in fatbin.read(path)]
        for gpu in self.stack.gpus:
            if not sources or not all(any(cubin.serves(gpu) for cubin in cubins) for cubins in sources):
                raise Unfit(f"has no code for compute capability {gpu}")
        if other := set().union(*(one.cuda_majors for one in linkages)) - {cuda_major(self.stack)}:
            raise Unfit(f"was built for CUDA {min(other)}")
        glibc = ".".join(map(str, max(one.glibc for one in linkages))) or "2.0"
        if self.glibc and key(glibc) > key(self.glibc):
            raise Unfit(f"needs glibc {glibc}, and this host has {self.glibc}")
        needed = (
            set().union(*(one.from_torch for one in linkages)).difference(*(one.defined for one in linkages))
        )
        if missing := needed - self._torch_symbols:
            raise Unfit(f"was built for another torch: {self.stack.torch} lacks {min(missing)}")
        return glibc

    @functools.cached_property
    def _torch_symbols(self) -> set[str]:
        """torch is linked out of the cache that `make` installs from, so it is downloaded once."""
        resolver = self.resolver
        with tempfile.TemporaryDirectory(dir=cache.part("sources")) as scratch:
            command = [
                "pip",
                "install",
                "--no-deps",
                "--no-build",
                "--target",
                scratch,
                "--python",
                sys.executable,
            ]
            command += ["--python-version", resolver.python, "--python-platform"]
            command += [
                f"{MACHINE}-manylinux_{resolver.glibc.replace('.', '_')}",
                f"torch==={self.torch.version}",
            ]
            finished = run_uv(command, resolver.sources, resolver.log, variables=resolver.variables)
            if not finished.ok:
                raise failure("downloading torch", finished.output, resolver.log)
            return set().union(*(elf.linkage(path).defined for path in Path(scratch).glob("torch/lib/*.so")))
