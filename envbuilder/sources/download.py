"""Fetch one file into the cache, and never hand out one with the wrong hash."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from envbuilder.inside.install import mirrored
from envbuilder.inside.manifest import sha256_of
from envbuilder.sources.failures import network_hint
from envbuilder.sources.mirrors import Sources, public
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused, Unavailable

_ATTEMPTS = 3
_CHUNK = 1 << 20


class _Interrupted(Exception):
    pass


def cached(filename: str, sha256: str) -> Path | None:
    path = cache.part("sources") / sha256 / filename
    return path if path.is_file() and sha256_of(path) == sha256 else None


def _chunks(url: str, sources: Sources) -> Iterator[bytes]:
    url = mirrored(url, sources.github)
    if urlsplit(url).scheme == "file":
        with open(url2pathname(urlsplit(url).path), "rb") as file:
            yield from iter(lambda: file.read(_CHUNK), b"")
    else:
        with sources.get(url) as response:
            response.raise_for_status()
            try:
                yield from response.iter_content(_CHUNK)
            except requests.RequestException:
                raise _Interrupted from None


def download(url: str, filename: str, sha256: str | None, sources: Sources) -> Path:
    """The file, in a folder named after its hash. With `sha256` None, whatever is served is taken."""
    if sha256 and (path := cached(filename, sha256)):
        return path
    partial = cache.part("sources") / f"{os.urandom(8).hex()}.partial"
    try:
        found = _fetch(url, partial, sources)
        if sha256 and found != sha256:
            raise Refused(
                f"{filename} does not have the expected hash: wanted SHA-256 {sha256}, got {found}.",
                hint="The lock was edited, or the mirror serves another file under that name.",
            )
        path = cache.part("sources") / found / filename
        path.parent.mkdir(exist_ok=True)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fetch(url: str, path: Path, sources: Sources) -> str:
    for _ in range(_ATTEMPTS):
        digest = hashlib.sha256()
        try:
            with path.open("wb") as file:
                for chunk in _chunks(url, sources):
                    process.checkpoint()
                    digest.update(chunk)
                    file.write(chunk)
            return digest.hexdigest()
        except _Interrupted:
            cause = "the transfer was cut short, or timed out"
        except requests.RequestException as error:  # already retried, where that makes sense
            cause = str(error)
            break
    raise Unavailable(f"Cannot download {public(url)}: {cause}", hint=network_hint(f"{url} {cause}"))
