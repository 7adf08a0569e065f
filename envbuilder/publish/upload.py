"""Copy a local image into a registry with no tag.

`docker push` cannot: it writes the tag along with the image, before a certificate can refer to it.
"""

import contextlib
import difflib
import functools
import gzip
import hashlib
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from envbuilder import host
from envbuilder.image import engine
from envbuilder.publish.registry import CONFIG, Json, Manifest, Registry, describe
from envbuilder.support import cache
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Reporter

_GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"
_PACKED = {b"\x1f\x8b": _GZIP, b"\x28\xb5": "application/vnd.oci.image.layer.v1.tar+zstd"}
_PIECE = 16 << 20
_MOST_THREADS = 16
_NEIGHBOURS = 6


def gzipped(file: IO[bytes], piece: int = _PIECE) -> Iterator[bytes]:
    """On all cores, as one gzip member for each piece. The same layer always gives the same bytes."""
    threads = min(host.cores(), _MOST_THREADS)
    # On CUDA's libraries, level 6 takes over twice as long as level 1, and saves under 3%.
    compress = functools.partial(gzip.compress, compresslevel=1, mtime=0)
    with ThreadPoolExecutor(threads) as pool:
        while pieces := list(filter(None, (file.read(piece) for _ in range(threads)))):
            yield from pool.map(compress, pieces)


def _known_layers(registry: Registry, stack_id: str) -> dict[str, Json]:
    """The layers of the images most like this one, by the digest of their unpacked form."""
    known: dict[str, Json] = {}
    for tag in difflib.get_close_matches(stack_id, registry.tags, _NEIGHBOURS):
        with contextlib.suppress(Refused, ValueError, KeyError, TypeError):  # someone else's artifact
            config, *layers = registry.manifest(tag).blobs
            unpacked = json.loads(registry.blob(config["digest"]))["rootfs"]["diff_ids"]
            known |= {n: one for n, one in zip(unpacked, layers, strict=True) if one["mediaType"] == _GZIP}
    return known


def _pack(layer: IO[bytes], folder: Path) -> Json:
    kind = _PACKED.get(layer.read(2))  # containerd's image store saves layers as it holds them
    layer.seek(0)
    digest = hashlib.sha256()
    with (folder / "partial").open("wb") as packed:
        for piece in iter(lambda: layer.read(_PIECE), b"") if kind else gzipped(layer):
            digest.update(piece)
            packed.write(piece)
    size = (folder / "partial").rename(folder / digest.hexdigest()).stat().st_size
    return {"mediaType": kind or _GZIP, "digest": f"sha256:{digest.hexdigest()}", "size": size}


def upload(registry: Registry, image: engine.Image, stack_id: str, reporter: Reporter) -> Manifest:
    known = _known_layers(registry, stack_id)
    with (
        reporter.step("Upload the layers") as step,
        cache.in_use(),
        tempfile.TemporaryDirectory(prefix="packed-", dir=cache.part("sources")) as scratch,
    ):
        step.detail = "saving the image"
        with engine.saved(image) as archive:
            config = archive.open(archive.config_name).read()
            if describe(CONFIG, config)["digest"] != engine.config_digest(image):
                raise Refused("`docker save` gave another image than the one that was asked for.")
            for number, (name, member) in enumerate(zip(image.layers, archive.layer_names, strict=True), 1):
                step.detail = f"packing layer {number} of {len(image.layers)}"
                known[name] = known.get(name) or _pack(archive.open(member), Path(scratch))
        new = list(Path(scratch).iterdir())
        size = sum(path.stat().st_size for path in new)
        step.detail = f"{len(new)} of {len(image.layers)} were new, {size / 1e6:.0f} MB"
        manifest = Manifest.of(config=describe(CONFIG, config), layers=[known[name] for name in image.layers])
        registry.put(manifest, None, config, *new)
    return manifest
