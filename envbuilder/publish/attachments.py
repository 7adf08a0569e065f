"""An image's certificates and its SBOM.

Each is an OCI referrer, and also has the tag KIND-IMAGE-FILE: the start of the image's digest, and the file's whole
SHA-256. The tag keeps it from garbage collection, and leads to the file with no manifest read. Version 0.1 wrote none.
"""

import re
from dataclasses import dataclass

from envbuilder.image.oci import BYTES, CONFIG, MANIFEST, Manifest, describe
from envbuilder.publish.registry import Registry, Rejected


@dataclass(frozen=True)
class Kind:
    name: str
    media_type: str
    filename: str

    def tag(self, image: str, blob: str = "") -> str:
        return f"{self.name}-{image.partition(':')[2][:12]}-{blob.partition(':')[2]}"


CERTIFICATE = Kind("certificate", "application/vnd.envbuilder.certificate.v1+json", "certificate.json")
SBOM = Kind("sbom", "application/vnd.cyclonedx+json", "sbom.cdx.json")


def _tagged(tags: list[str], image: str, kind: Kind) -> dict[str, str]:
    found = (re.fullmatch(f"{kind.tag(image)}([0-9a-f]{{64}})", tag) for tag in tags)
    return {f"sha256:{match[1]}": match[0] for match in found if match}


def _referring(registry: Registry, image: str, kind: Kind) -> dict[str, str]:
    manifests = map(registry.manifest, registry.referrers(image, kind.media_type))
    return {blob["digest"]: manifest.digest for manifest in manifests for blob in manifest.blobs[1:2]}


def attached(registry: Registry, image: str, kind: Kind) -> dict[str, str]:
    """Each file's digest, and the tag or digest of the manifest that holds it."""
    return _tagged(registry.tags, image, kind) or _referring(registry, image, kind)


def tag_referrers(registry: Registry, image: str, kind: Kind) -> set[str]:
    """Give a tag to those that lack one. Returns the digests of all the files."""
    tagged = _tagged(registry.tags, image, kind)
    referring = _referring(registry, image, kind)
    for blob in referring.keys() - tagged.keys():
        registry.put(registry.manifest(referring[blob]), kind.tag(image, blob))
    return {*tagged, *referring}


def attach(registry: Registry, image: Manifest, kind: Kind, body: bytes) -> str:
    """Returns the digest of the file's manifest."""

    def put(config_type: str, layer_type: str, **more: str) -> str:
        layer = describe(layer_type, body) | {
            "annotations": {"org.opencontainers.image.title": kind.filename}
        }
        config, subject = describe(config_type, b"{}"), describe(MANIFEST, image.body)
        manifest = Manifest.of(**more, config=config, layers=[layer], subject=subject)
        registry.put(manifest, kind.tag(image.digest, str(layer["digest"])), b"{}", body)
        return manifest.digest

    try:
        return put("application/vnd.oci.empty.v1+json", kind.media_type, artifactType=kind.media_type)
    except Rejected as error:
        if "manifest invalid" not in error.message:
            raise
        return put(CONFIG, BYTES)  # GitLab takes only the media types on its own list
