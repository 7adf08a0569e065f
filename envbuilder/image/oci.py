"""Images in the OCI format: manifests, layouts, and a local image's layers packed for a registry."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from envbuilder import host
from envbuilder.image import engine
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused, Unavailable
from envbuilder.support.progress import Step

Json = dict[str, Any]

DIGEST = r"sha256:[0-9a-f]{64}"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
BYTES = "application/octet-stream"
_GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"
_PACKED = {b"\x1f\x8b": _GZIP, b"\x28\xb5": "application/vnd.oci.image.layer.v1.tar+zstd"}
_PIECE = 16 << 20
_MOST_THREADS = 16
_PACKED_SHARE = 0.55


def describe(media_type: str, body: bytes) -> Json:
    return {
        "mediaType": media_type,
        "digest": f"sha256:{hashlib.sha256(body).hexdigest()}",
        "size": len(body),
    }


@dataclass(frozen=True)
class Manifest:
    body: bytes

    @classmethod
    def of(cls, **fields: object) -> "Manifest":
        return cls(json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **fields}).encode())

    @property
    def digest(self) -> str:
        return str(describe(MANIFEST, self.body)["digest"])

    @property
    def blobs(self) -> list[Json]:
        """The config, then the layers. Empty for anything that is not an image's or an artifact's manifest."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(self.body)
            blobs = [fields["config"], *fields["layers"]]
            if all(re.fullmatch(DIGEST, blob["digest"]) for blob in blobs):
                return blobs
        return []

    @property
    def config_digest(self) -> str | None:
        return self.blobs[0]["digest"] if self.blobs else None


def write_layout(folder: Path, manifest: Manifest, *blobs: bytes | Path) -> None:
    """A blob that is a file has its SHA-256 as its name."""
    (store := folder / "blobs/sha256").mkdir(parents=True)
    for blob in {manifest.body, *blobs}:
        if isinstance(blob, Path):
            (store / blob.name).symlink_to(blob)
        else:
            (store / hashlib.sha256(blob).hexdigest()).write_bytes(blob)
    index = {"schemaVersion": 2, "manifests": [describe(MANIFEST, manifest.body)]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


def gzipped(file: IO[bytes], piece: int = _PIECE) -> Iterator[bytes]:
    """On all cores, as one gzip member for each piece. A layer gives the same bytes each time."""
    threads = min(host.cores(), _MOST_THREADS)
    # On CUDA's libraries, level 6 takes over twice as long as level 1, and saves under 3%.
    compress = functools.partial(gzip.compress, compresslevel=1, mtime=0)
    with ThreadPoolExecutor(threads) as pool:
        while pieces := list(filter(None, (file.read(piece) for _ in range(threads)))):
            yield from pool.map(compress, pieces)


def _pack(folder: Path, layer: io.BufferedReader) -> Json:
    kind = _PACKED.get(layer.peek(2)[:2])  # containerd's image store saves layers as it holds them
    digest = hashlib.sha256()
    with (folder / "partial").open("wb") as file:
        for piece in iter(lambda: layer.read(_PIECE), b"") if kind else gzipped(layer):
            process.checkpoint()
            digest.update(piece)
            file.write(piece)
    size = (folder / "partial").rename(folder / digest.hexdigest()).stat().st_size
    return {"mediaType": kind or _GZIP, "digest": f"sha256:{digest.hexdigest()}", "size": size}


@contextlib.contextmanager
def packed(image: engine.Image, step: Step) -> Iterator[tuple[Manifest, list[bytes | Path]]]:
    """The image's manifest and its blobs."""
    with cache.in_use(), tempfile.TemporaryDirectory(prefix="packed-", dir=cache.part("sources")) as scratch:
        need, free = image.size * _PACKED_SHARE, shutil.disk_usage(scratch).free
        if free < need:
            raise Unavailable(
                f"Too little disk: the packed image needs {need / 1e9:.1f} GB at {scratch}, "
                f"and {free / 1e9:.1f} GB is free.",
                hint="Free some space, or move the cache with ENVBUILDER_CACHE_DIR.",
            )
        step.detail = "saving and packing the image"
        config, layers = engine.save(image, functools.partial(_pack, Path(scratch)))
        if describe(CONFIG, config)["digest"] != engine.config_digest(image):
            raise Refused("`docker save` gave another image than the one that was asked for.")
        step.detail = f"{sum(layer['size'] for layer in layers) / 1e6:.0f} MB"
        yield Manifest.of(config=describe(CONFIG, config), layers=layers), [config, *Path(scratch).iterdir()]
