"""One repository, read and written through oras, with the log-in and the trust that Docker has for it."""

import json
import os
import re
import tempfile
from pathlib import Path

from envbuilder.image import engine
from envbuilder.image.oci import BYTES, CONFIG, Manifest, describe, write_layout
from envbuilder.inside import stall
from envbuilder.publish import oras
from envbuilder.publish.reference import TAG, Repository
from envbuilder.sources.site_settings import ca_bundle
from envbuilder.support import process
from envbuilder.support.errors import Refused, Unavailable
from envbuilder.support.files import MEBIBYTE

CERTIFICATES = Path("/etc/docker/certs.d")
_SIZE_LIMIT = 4 * MEBIBYTE
_ATTEMPTS = 3
_PATIENCE = 10  # times a download's: a registry may hash a whole layer before it answers
_ABSENT = re.compile(r"(?i)not found$|(name|manifest|blob) unknown|status code 404")
_DENIED = re.compile(
    r"(?i)status code 40[13]|(unauthorized|denied|forbidden):|credential (not found|required)"
)
_REJECTED = re.compile(r"Error response from registry(?!.*status code 5)")


class Rejected(Unavailable):
    """The registry answered, and said no. Trying again would not help."""


class Denied(Rejected):
    pass


class Absent(Rejected):
    pass


def _may_be_plain(host: str) -> bool:
    """Docker's rule: on loopback, or where its settings say so."""
    if re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1])(:\d+)?", host):
        return True
    try:
        return engine.info()["RegistryConfig"]["IndexConfigs"][host]["Secure"] is False
    except (Unavailable, KeyError, TypeError):
        return False


class Registry:
    def __init__(self, repository: Repository, *, writing: bool = False) -> None:
        self.repository, self.plain_http = repository, False
        self.denial: Denied | None = None  # the first that was taken for "absent"
        own = sorted((CERTIFICATES / repository.host).glob("*.crt"))
        self.environment = {**os.environ, "SSL_CERT_FILE": str(ca_bundle(*own))}
        # Quay denies a repository that is not there yet, and Artifactory a tag. So a denied read means "absent"
        # once the log-in has worked, or if a write will follow and tell.
        self._denied_is_absent = writing or bool(repository.pin)
        try:
            self.tags = self._list_tags()
        except Unavailable as error:
            if isinstance(error, Rejected) or "x509" in error.message or not _may_be_plain(repository.host):
                raise
            self.plain_http = True
            self.tags = self._list_tags()
        self._denied_is_absent = writing or bool(self.tags)

    def _oras(self, *arguments: str | Path, side: str = "") -> str:
        command = [oras.program(), *arguments, f"--{side}plain-http={str(self.plain_http).lower()}"]
        silence = stall.seconds() * (_PATIENCE if side == "to-" else 1)
        finished = process.run(command, env=self.environment, capture=True, stall=silence)
        if finished.ok:
            return finished.stdout
        host = self.repository.host
        said = next(iter(re.findall(r"(?m)^Error.*", finished.output)), engine.last_line(finished))[:600]
        message = f"{self.repository}: {'the transfer stalled' if finished.timed_out else said}"
        if _DENIED.search(said):
            raise Denied(message, hint=f"Run `docker login {host}`, as an account with access to it.")
        if _ABSENT.search(said) or _REJECTED.search(said):
            raise (Absent if _ABSENT.search(said) else Rejected)(message)
        trust = f"If it has a CA of its own, put that in {CERTIFICATES / host}/ca.crt."
        raise Unavailable(message, hint=trust if "x509" in said else "Check the name and the network.")

    def _look_up(self, *arguments: str | Path) -> str | None:
        try:
            return self._oras(*arguments)
        except Denied as error:
            if not self._denied_is_absent:
                raise
            self.denial = self.denial or error
        except Absent:
            pass
        return None

    def _list_tags(self) -> list[str]:
        listed = self._look_up("repo", "tags", str(self.repository)) or ""
        return [tag for tag in listed.split() if re.fullmatch(TAG, tag)]

    def resolve(self, name: str) -> str | None:
        """A manifest's digest. Docker Hub counts the reads of manifests against a limit, and not these."""
        return (self._look_up("resolve", self.repository.at(name)) or "").strip() or None

    def _fetch(self, kind: str, name: str) -> bytes | None:
        """oras checks what it fetches against its digest."""
        with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
            path = Path(scratch, kind)
            if self._look_up(kind, "fetch", "--output", path, self.repository.at(name)) is None:
                return None
            if path.stat().st_size > _SIZE_LIMIT:
                raise Refused(f"{self.repository} holds a document over {_SIZE_LIMIT // MEBIBYTE} MiB.")
            return path.read_bytes()

    def manifest(self, name: str) -> Manifest:
        return Manifest(self._fetch("manifest", name) or b"")

    def blob(self, digest: str) -> bytes:
        return self._fetch("blob", digest) or b""

    def referrers(self, digest: str, kind: str) -> list[str]:
        answer = self._look_up(
            "discover", "--format=json", "--artifact-type", kind, self.repository.at(digest)
        )
        found = json.loads(answer or "{}")
        return [entry["digest"] for entry in found.get("manifests") or found.get("referrers") or ()]

    def _copy(self, *arguments: str, side: str) -> None:
        """Each attempt leaves out the layers that have arrived."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._oras("cp", *arguments, side=side)
                return
            except Unavailable as error:
                if isinstance(error, Rejected) or not attempts_left:
                    raise

    def put(self, manifest: Manifest, tag: str | None = None, *blobs: bytes | Path) -> None:
        """Send a manifest, after those of its blobs that the repository lacks."""
        with tempfile.TemporaryDirectory(prefix="envbuilder-") as layout:
            write_layout(Path(layout), manifest, *blobs)
            target = self.repository.at(tag) if tag else str(self.repository)
            try:
                self._copy("--from-oci-layout", f"{layout}@{manifest.digest}", target, side="to-")
            except Rejected:
                # Where tags are immutable it may be there already, or only the list of referrers was refused.
                if not tag or self.resolve(tag) != manifest.digest:
                    raise

    def check_writable(self, blob: bytes) -> None:
        """Before the minutes that packing takes. `blob` is one that will be needed anyway."""
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(blob)
                self._oras("blob", "push", str(self.repository), file.name)
        except Denied:
            # That command reads first. `cp` asks for a token to push, for which Quay makes the repository.
            probe = Manifest.of(config=describe(CONFIG, b"{}"), layers=[describe(BYTES, blob)])
            self.put(probe, None, b"{}", blob)

    def download(self, digest: str, layout: Path) -> None:
        self._copy(self.repository.at(digest), "--to-oci-layout", f"{layout}:image", side="from-")
