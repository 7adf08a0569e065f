"""Sign and verify through cosign, with a key and with no public service."""

import os
import re
import shutil

from envbuilder.image.engine import last_line
from envbuilder.publish.registry import Registry
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Unavailable

# cosign 3 would otherwise ask Sigstore's services, and keep signatures where cosign 2 does not look.
_OFF_WHERE_KNOWN = ("--use-signing-config=false", "--new-bundle-format=false")
_UNSIGNED = re.compile(r"(?i)no (matching )?signatures|invalid signature")
_BAD_KEY = re.compile(r"(?i)decrypt|pem|(reading|loading) (public |private )?key|inappropriate ioctl")


class Cosign:
    """`key` is a file, or any address that cosign takes, such as env://NAME or a KMS key."""

    def __init__(self, key: str, verb: str) -> None:
        if "://" not in key and not os.path.isfile(key := os.path.expanduser(key)):
            raise BadInput(f"The key {key[:20] + '...' if chr(10) in key else key} is not a file.")
        if not shutil.which("cosign"):
            raise Unavailable("A key was given, and there is no `cosign` on PATH.", hint="Install cosign.")
        # The help leaves out deprecated flags, so each is tried.
        known = [flag for flag in _OFF_WHERE_KNOWN if process.run(["cosign", verb, flag, "--help"]).ok]
        self._command = ["cosign", verb, f"--key={key}", *known]

    def _run(self, registry: Registry, digest: str, *options: str) -> process.Finished:
        plain = ["--allow-http-registry"] if registry.plain_http else []
        command = [*self._command, *options, *plain, registry.repository.at(digest)]
        # With a log's key named, cosign fetches no trusted root. No log is used, so the key is never read.
        environment = {"COSIGN_PASSWORD": "", **registry.environment, "SIGSTORE_REKOR_PUBLIC_KEY": os.devnull}
        return process.run(command, env=environment, timeout=600)

    def _failure(self, finished: process.Finished) -> BadInput | Unavailable:
        if _BAD_KEY.search(last_line(finished)):
            return BadInput(
                f"cosign cannot use the key: {last_line(finished)}",
                hint="push takes the private key, with its password in COSIGN_PASSWORD, and pull the public one.",
            )
        return Unavailable(f"cosign failed: {last_line(finished)}")

    def sign(self, registry: Registry, digest: str) -> None:
        finished = self._run(registry, digest, "--yes", "--tlog-upload=false")
        if not finished.ok:
            raise self._failure(finished)

    def is_signed(self, registry: Registry, digest: str) -> bool:
        finished = self._run(registry, digest, "--insecure-ignore-tlog")
        if not finished.ok and not _UNSIGNED.search(finished.output):
            raise self._failure(finished)
        return finished.ok
