"""What envbuilder adds to a rendered folder when it runs the build itself: installers, wheels, and secrets."""

import hashlib
import io
import os
import re
import shutil
import ssl
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from envbuilder import host
from envbuilder.image.render import FOLDER, rendered
from envbuilder.inside import stall
from envbuilder.inside.arch import PLATFORM
from envbuilder.inside.layout import OPS_NAME
from envbuilder.install.environment import HostInstaller
from envbuilder.install.wheel_cache import get_or_build
from envbuilder.lock.file import LOCK_NAME
from envbuilder.lock.model import CondaPackage, Lock
from envbuilder.sources.download import cached, download
from envbuilder.sources.mirrors import Sources
from envbuilder.sources.rattler_tool import call_rattler
from envbuilder.support.errors import BadInput
from envbuilder.support.files import write_text

_PYTHON = b'#!/bin/sh\nexec /run/tools/env/bin/python "$@"\n'
_UNUSED = re.compile(r"/(__pycache__|env/(include|share|conda-meta))$|\.a$")
_NOT_FOR_RUNNING = ("pip", "tk", f"ld_impl_{PLATFORM}", "tzdata")
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def _python_closure(lock: Lock) -> list[CondaPackage]:
    packages = {package.name: package for package in lock.conda if package.name not in _NOT_FOR_RUNNING}
    found, wanted = {}, ["python"]
    while wanted:
        if (name := wanted.pop()) in packages and name not in found:
            found[name] = packages[name]
            wanted += [re.split(r"[ <>=]", need)[0] for need in packages[name].depends]
    return [found[name] for name in sorted(found)]


def _tools(job: HostInstaller) -> Path:
    """The locked Python with this envbuilder's own installers, so that the OS image needs no package manager."""
    packages = _python_closure(job.lock)

    def pack(out: Path) -> None:
        prefix = out / "env"
        request = {"action": "install", "packages": [p.model_dump() for p in packages], "prefix": str(prefix)}
        call_rattler(request, "fetching Python", job.sources, job.logs / "image-tools.log")
        parts = {prefix: "env", job.rattler / "rattler": "site/rattler", job.uv.resolve(): "site/bin/uv"}
        with tarfile.open(out / "tools.tar", "w") as tar:
            for path, name in parts.items():
                tar.add(path, name, filter=_as_root)
            launcher = tarfile.TarInfo("python")
            launcher.size, launcher.mode = len(_PYTHON), 0o755
            tar.addfile(launcher, io.BytesIO(_PYTHON))
        shutil.rmtree(prefix)

    inputs = " ".join([version("uv"), version("py-rattler"), *(package.sha256 for package in packages)])
    key = f"image-tools-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}"
    return get_or_build(key, pack, on_wait=lambda: None) / "tools.tar"


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The same archive each time. Also, a directory service's user ids are beyond what a rootless engine maps."""
    member.uid = member.gid = member.mtime = 0
    return None if _UNUSED.search(f"/{member.name}") else member


def _link(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # another file system
        shutil.copy2(source, destination)


class Context:
    """A build context of our own, so that nothing is added to the user's folder."""

    def __init__(self, job: HostInstaller, lock_text: str, base: str) -> None:
        self.job, self.path = job, job.work / "context"
        for name, text in {**rendered(job.lock, base), LOCK_NAME: lock_text}.items():
            write_text(self.path / name, text)
            (self.path / name).chmod(0o644)  # a file's mode is part of Docker's cache key
        (self.path / ".dockerignore").unlink()
        _link(_tools(job), self.path / f"{FOLDER}.tar")
        for package in job.lock.python:
            if package.is_wheel and package.source == "url":
                wheel = download(package.url, package.filename, package.sha256, job.sources)
                _link(wheel, self._given(package.name) / package.filename)
            elif package.source == "pytorch" and (hashed := cached(package.filename, package.sha256)):
                _link(hashed, self._given(package.name) / package.filename)

    def _given(self, name: str) -> Path:
        return self.path / FOLDER / "given" / name

    def give_source(self, package: dict[str, Any]) -> None:
        """Fetched here, where the user's git log-in and local files are."""
        top = self.job.fetch_source(package, self.job.work / f"source-{package['name']}")
        self._given(package["name"]).mkdir(parents=True)
        top.rename(self._given(package["name"]) / "source")

    def give_wheel(self, name: str, built: Path) -> None:
        shutil.rmtree(self._given(name), ignore_errors=True)
        for path in (*built.glob("*.whl"), *built.glob(OPS_NAME)):
            _link(path, self._given(name) / "built" / path.name)


def check_sources(sources: Sources) -> None:
    if any(url and url.startswith("file:") for url in (sources.pypi, sources.conda, sources.pytorch)):
        raise BadInput(
            "A mirror is a file: address, which an image build cannot see.",
            hint="Serve that folder over HTTP. A loopback address will do.",
        )


@contextmanager
def secrets(sources: Sources) -> Iterator[list[str]]:
    """`docker build` options that hand over this machine's mirrors, proxies, log-ins and CA bundle."""
    site = {
        name: value
        for name, value in sources.environment.items()
        if name.upper().endswith(("_PROXY", stall.VARIABLE))
    }
    site |= {
        **sources.mirrors,
        "ENVBUILDER_JOBS": str(host.cores()),
        "ENVBUILDER_MEMORY": str(host.memory_bytes()),
    }
    texts = {"site": "".join(f"{name}={' '.join(value.split())}\n" for name, value in site.items())}
    if bundle := sources.environment.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile:
        # Each certificate once: a secret holds at most 500 kB.
        texts["ca"] = "\n".join(dict.fromkeys(_PEM.findall(Path(bundle).read_text("utf-8", "ignore")))) + "\n"
    netrc = Path(sources.environment.get("NETRC") or Path.home() / ".netrc")
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:  # readable by this user alone
        if netrc.is_file():
            shutil.copyfile(netrc, Path(scratch, "netrc"))
        for name, text in texts.items():
            write_text(Path(scratch, name), text)
        yield [f"--secret=id={path.name},src={path}" for path in sorted(Path(scratch).iterdir())]
