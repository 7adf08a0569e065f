"""Copy a local image into a registry with no tag.

`docker push` cannot: it writes the tag along with the image, before a certificate can refer to it.
"""

import functools
import gzip
import hashlib
import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from envbuilder import host
from envbuilder.image import engine
from envbuilder.publish.registry import CONFIG, Descriptor, Manifest, Registry, describe, manifest_of
from envbuilder.support import cache, process
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Reporter, Step

_GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"
_PACKED = {b"\x1f\x8b": _GZIP, b"\x28\xb5": "application/vnd.oci.image.layer.v1.tar+zstd"}
_PIECE = 16 << 20
_MOST_THREADS = 16
_MOST_NEIGHBOURS = 60


def gzipped(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """On all cores, as one gzip member for each piece. The same layer always gives the same bytes."""
    threads = min(host.cores(), _MOST_THREADS)
    waiting: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            waiting.append(pool.submit(gzip.compress, piece, 6, mtime=0))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _layers_of(registry: Registry, tag: str) -> dict[str, Descriptor]:
    try:
        manifest = registry.manifest(tag)
        if not (manifest and (config := manifest.contents.config)):
            return {}
        unpacked = json.loads(registry.blob(config.digest))["rootfs"]["diff_ids"]
        return dict(zip(unpacked, manifest.contents.layers or (), strict=True))
    except (Refused, ValueError, KeyError, TypeError):
        return {}  # someone else's artifact


def _known_layers(registry: Registry, stack_id: str) -> dict[str, Descriptor]:
    """The repository's layers, by the digest of their unpacked form, from the images most like this one."""
    tags = [tag for tag in registry.tags() if not tag.startswith("sha256-")]
    tags.sort(key=lambda tag: (tag != stack_id, len(tag)))
    tasks = [functools.partial(_layers_of, registry, tag) for tag in tags[:_MOST_NEIGHBOURS]]
    found = process.together(tasks, workers=8)
    return {name: layer for layers in found for name, layer in layers.items() if layer.mediaType == _GZIP}


def _send(registry: Registry, layer: IO[bytes], say: Callable[[str], None]) -> Descriptor:
    kind = _PACKED.get(layer.read(2))  # containerd's image store saves layers as it holds them
    layer.seek(0)
    pieces = iter(lambda: layer.read(_PIECE), b"")
    digest = hashlib.sha256()
    with tempfile.TemporaryFile(dir=cache.part("sources")) as packed:
        for piece in pieces if kind else gzipped(pieces):
            digest.update(piece)
            packed.write(piece)
            say(f"{layer.tell() / 1e6:.0f} MB packed")
        descriptor = Descriptor(
            mediaType=kind or _GZIP, digest=f"sha256:{digest.hexdigest()}", size=packed.tell()
        )
        say(f"sending {descriptor.size / 1e6:.0f} MB")
        registry.put_blob(descriptor.digest, packed)
    return descriptor


def _send_layers(
    registry: Registry, archive: engine.Archive, names: Sequence[str], stack_id: str, step: Step
) -> list[Descriptor]:
    known, sent = _known_layers(registry, stack_id), []
    layers: list[Descriptor] = []

    def say(text: str) -> None:
        step.detail = f"layer {len(layers) + 1} of {len(names)}, {text}"

    for name, member in zip(names, archive.layer_names, strict=True):
        if name not in known or not registry.has_blob(known[name].digest):
            known[name] = _send(registry, archive.open(member), say)
            sent.append(known[name].size)
        layers.append(known[name])
    step.detail = f"{len(sent)} of {len(names)} were new, {sum(sent) / 1e6:.0f} MB"
    return layers


def upload(registry: Registry, image: engine.Image, stack_id: str, reporter: Reporter) -> Manifest:
    with reporter.step("Upload the layers") as step:
        step.detail = "saving the image"
        with engine.saved(image) as archive:
            config = archive.open(archive.config_name).read()
            if describe(CONFIG, config).digest != engine.config_digest(image):
                raise Refused("`docker save` gave another image than the one that was asked for.")
            layers = _send_layers(registry, archive, image.layers, stack_id, step)
        config_entry = registry.put_bytes(CONFIG, config).fields()
        manifest = manifest_of(config=config_entry, layers=[layer.fields() for layer in layers])
        registry.put_manifest(manifest)
    return manifest
