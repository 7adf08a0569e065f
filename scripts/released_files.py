"""Read a library's releases from a simple index that gives JSON with upload times and serves byte ranges."""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urljoin

import requests
from packaging.version import Version

from envbuilder.diagnose.modules import distribution

_BLOCK = 2 << 20
session = requests.Session()


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = (0, self.position, self.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        if (end := min(self.position + len(buffer), self.size)) <= self.position:
            return 0
        answer = session.get(self.url, headers={"Range": f"bytes={self.position}-{end - 1}"}, timeout=600)
        answer.raise_for_status()
        buffer[: len(answer.content)] = answer.content
        self.position += len(answer.content)
        return len(answer.content)


def releases(index: str, library: str, since: str) -> dict[Version, dict[str, Any]]:
    """One file of each release, the oldest first: a wheel for Linux, or else the sdist."""
    page = f"{index.rstrip('/')}/{distribution(library)}/"
    answer = session.get(page, headers={"Accept": "application/vnd.pypi.simple.v1+json"}, timeout=60)
    files = {}
    for file in sorted(answer.json()["files"], key=lambda file: file["filename"].endswith(".whl")):
        found = re.match(
            r"[\w-]+?-(\d[\d.]*(?:post\d+)?)(?:\.tar\.gz|-.*(?:any|linux.*x86_64)\.whl)", file["filename"]
        )
        # A release 0.0.0 only reserves the name.
        if (
            found
            and any(Version(found[1]).release)
            and not file.get("yanked")
            and file["upload-time"] >= since
        ):
            files[Version(found[1])] = {**file, "url": urljoin(answer.url, file["url"])}
    return dict(sorted(files.items()))


def sources(file: dict[str, Any]) -> Iterator[tuple[str, object, Callable[[], bytes]]]:
    """Each path, with something that changes when its text does, and the way to read it."""
    if file["filename"].endswith(".whl"):
        wheel = zipfile.ZipFile(io.BufferedReader(RemoteFile(file["url"], file["size"]), _BLOCK))
        yield from ((info.filename, info.CRC, partial(wheel.read, info)) for info in wheel.infolist())
        return
    with tarfile.open(fileobj=io.BytesIO(session.get(file["url"], timeout=600).content)) as archive:
        for info in archive:
            if (
                info.isfile()
                and info.name.endswith((".py", "PKG-INFO"))
                and (opened := archive.extractfile(info))
            ):
                text = opened.read()
                yield info.name.partition("/")[2].removeprefix("src/"), text, partial(bytes, text)
