"""One repository's tags, manifests, blobs and referrers, as the OCI distribution specification has them."""

import hashlib
import io
import json
import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Annotated, Any

import requests
from pydantic import ConfigDict, Field, ValidationError

from envbuilder.publish.connection import Broken, Connection
from envbuilder.publish.reference import DIGEST, TAG
from envbuilder.support.errors import Refused, Unavailable
from envbuilder.support.files import MEBIBYTE
from envbuilder.support.record import Record

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
CERTIFICATE = "application/vnd.envbuilder.certificate.v1+json"
SBOM = "application/vnd.cyclonedx+json"
SIZE_LIMIT = 4 * MEBIBYTE
EMPTY = "application/vnd.oci.empty.v1+json"
_ACCEPT = f"{MANIFEST}, {INDEX}, application/vnd.docker.distribution.manifest.v2+json"
_ATTEMPTS = 3
_SETTLE_SECONDS = 0.2


class Descriptor(Record):
    model_config = ConfigDict(extra="allow")

    mediaType: str
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: int
    artifactType: str | None = None

    def fields(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Contents(Record):
    """What is used of a manifest or an index."""

    model_config = ConfigDict(extra="ignore")

    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] | None = ()
    manifests: tuple[Descriptor, ...] | None = ()


@dataclass(frozen=True)
class Manifest:
    body: bytes
    media_type: str = MANIFEST

    @property
    def descriptor(self) -> Descriptor:
        return describe(self.media_type, self.body)

    @property
    def digest(self) -> str:
        return self.descriptor.digest

    @property
    def contents(self) -> Contents:
        """Empty for anything that is no manifest we know."""
        try:
            return Contents.model_validate_json(self.body)
        except ValidationError:
            return Contents()


def describe(media_type: str, body: bytes) -> Descriptor:
    return Descriptor(
        mediaType=media_type, digest=f"sha256:{hashlib.sha256(body).hexdigest()}", size=len(body)
    )


def manifest_of(media_type: str = MANIFEST, **fields: object) -> Manifest:
    return Manifest(json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode(), media_type)


class Registry:
    """Whatever is fetched by digest is checked against it."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.repository = connection, connection.repository

    def _body(self, response: requests.Response) -> bytes:
        body = b""
        with self.connection.reading(), response:
            for chunk in response.iter_content(MEBIBYTE):
                body += chunk
                if len(body) > SIZE_LIMIT:
                    raise Refused(f"{self.repository} holds a document over {SIZE_LIMIT // MEBIBYTE} MiB.")
        return body

    def _ask(
        self, method: str, path: str, *, absent: tuple[int, ...] = (), **options: Any
    ) -> requests.Response:
        response = self.connection.request(method, path, **options)
        if response.ok or response.status_code in absent:
            return response
        said = re.findall(r'"message": ?"([^"]{1,300})', self._body(response).decode(errors="replace"))
        kind = Broken if response.status_code >= 500 else Unavailable
        raise kind(f"{self.repository} answered {response.status_code}: {(said or [response.reason])[0]}")

    def _checked(self, response: requests.Response, name: str) -> bytes:
        body = self._body(response)
        if ":" in name and describe("", body).digest != name:
            raise Refused(f"{self.repository} serves other content under the digest {name}.")
        return body

    def _pages(self, path: str | None, *, absent: tuple[int, ...]) -> list[bytes] | None:
        pages = []
        while path:
            response = self._ask("GET", path, absent=absent)
            pages.append(self._body(response))
            if not response.ok:
                return None
            path = response.links.get("next", {}).get("url")
        return pages

    def tags(self) -> list[str]:
        try:
            pages = [json.loads(page) for page in self._pages("tags/list", absent=(404,)) or ()]
            return [tag for page in pages for tag in page.get("tags") or () if re.fullmatch(TAG, tag)]
        except (ValueError, AttributeError, TypeError):
            raise Unavailable(f"{self.repository.host} does not answer as a container registry.") from None

    def manifest(self, name: str) -> Manifest | None:
        response = self._ask("GET", f"manifests/{name}", headers={"Accept": _ACCEPT}, absent=(404,))
        if not response.ok:
            response.close()
            return None
        return Manifest(self._checked(response, name), response.headers.get("Content-Type", MANIFEST))

    def blob(self, digest: str) -> bytes:
        return self._checked(self._ask("GET", f"blobs/{digest}"), digest)

    def has_blob(self, digest: str) -> bool:
        with self._ask("HEAD", f"blobs/{digest}", absent=(404,)) as response:
            return response.ok

    def put_blob(self, digest: str, file: IO[bytes]) -> None:
        binary = {"Content-Type": "application/octet-stream"}
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not self.has_blob(digest):
                    place = self._place(self._ask("POST", "blobs/uploads/"))
                    place = self._place(self._ask("PATCH", place, headers=binary, data=file))
                    self._ask("PUT", f"{place}{'&' if '?' in place else '?'}digest={digest}").close()
                return
            except Broken:
                if not attempts_left:
                    raise

    def _place(self, response: requests.Response) -> str:
        with response:
            if "Location" not in response.headers:
                raise Unavailable(f"{self.repository.host} does not answer as a container registry.")
            return response.headers["Location"]

    def put_bytes(self, media_type: str, body: bytes) -> Descriptor:
        descriptor = describe(media_type, body)
        self.put_blob(descriptor.digest, io.BytesIO(body))
        return descriptor

    def put_manifest(self, manifest: Manifest, tag: str | None = None) -> Mapping[str, str]:
        """With no tag, only its digest leads to it."""
        path, headers = f"manifests/{tag or manifest.digest}", {"Content-Type": manifest.media_type}
        with self._ask("PUT", path, headers=headers, data=manifest.body) as response:
            return response.headers

    def _listed_under_tag(self, subject: str) -> list[Descriptor]:
        """A registry with no referrers API keeps them in an index, under a tag made of the digest."""
        index = self.manifest(subject.replace(":", "-"))
        return list(index.contents.manifests or ()) if index else []

    def referrers(self, subject: str, kind: str) -> list[str]:
        """Both places are read: a repository may have been copied from a registry of the other sort."""
        pages = self._pages(f"referrers/{subject}", absent=(400, 404, 405, 406)) or ()
        found = [entry for page in pages for entry in Manifest(page).contents.manifests or ()]
        found += self._listed_under_tag(subject)
        return list(dict.fromkeys(entry.digest for entry in found if entry.artifactType == kind))

    def attach(self, subject: Manifest, kind: str, filename: str, body: bytes) -> str:
        """Add a referrer, and return its digest. The same file is never listed twice."""
        layer = self.put_bytes(kind, body).fields() | {
            "annotations": {"org.opencontainers.image.title": filename}
        }
        config = self.put_bytes(EMPTY, b"{}").fields()
        artifact = manifest_of(
            artifactType=kind, config=config, layers=[layer], subject=subject.descriptor.fields()
        )
        if "OCI-Subject" in self.put_manifest(artifact):
            return artifact.digest
        entry = artifact.descriptor.model_copy(update={"artifactType": kind})
        # The index has no lock, and the jobs of several GPUs may push at once: write, wait, and look again.
        for _ in range(10):
            listed = self._listed_under_tag(subject.digest)
            if any(other.digest == artifact.digest for other in listed):
                return artifact.digest
            started = time.monotonic()
            index = manifest_of(INDEX, manifests=[other.fields() for other in (*listed, entry)])
            self.put_manifest(index, subject.digest.replace(":", "-"))
            time.sleep((_SETTLE_SECONDS + 2 * (time.monotonic() - started)) * random.uniform(1, 2))
        raise Unavailable(f"{self.repository} does not keep the list of an image's referrers.")
