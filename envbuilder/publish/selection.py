"""Which of a repository's images answers a request here. Only manifests and certificates are read."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuilder import host
from envbuilder.certificate.evidence import meets, parse_certificate, rank
from envbuilder.certificate.model import Certificate
from envbuilder.lock.ops import load_ops
from envbuilder.matrix import Hardware, Matrix, Request, Stack, satisfies
from envbuilder.matrix.request import parse_driver
from envbuilder.matrix.versions import key
from envbuilder.publish.registry import CERTIFICATE, Manifest, Registry
from envbuilder.publish.signing import Cosign
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Refused

_SHOWN = 12


@dataclass(frozen=True)
class Candidate:
    """One certificate, and the image that it really is for."""

    tag: str
    digest: str  # of the image's manifest
    config_digest: str
    created: str
    artifact: str  # the digest of the certificate's own manifest
    certificate: Certificate
    stack: Stack


@dataclass(frozen=True)
class Criteria:
    matrix: Matrix
    request: Request
    hardware: Hardware
    level: str

    @functools.cached_property
    def machine(self) -> Hardware:
        """With --gpu, the image is meant for another machine. An image brings its own glibc."""
        named = tuple(map(self.matrix.parse_gpu, self.matrix.capabilities(self.request)))
        driver = None if named else self.hardware.driver
        if self.request.driver is not None:
            driver = parse_driver(self.request.driver)
        return Hardware(gpus=named or self.hardware.gpus, driver=driver)

    def lacks(self, candidate: Candidate) -> str | None:
        """What makes it another stack than the one that was asked for."""
        if not satisfies(candidate.stack, self.request.model_copy(update={"gpus": ()})):
            return f"it is {candidate.stack.id}, with DeepSpeed {candidate.stack.deepspeed}"
        versions = candidate.certificate.versions
        python = {"python_version": candidate.stack.python, "python_full_version": versions.get("python", "")}
        for need in map(Requirement, self.request.extras.wheels):
            if need.marker and not need.marker.evaluate(python):
                continue
            version = versions.get(canonicalize_name(need.name))
            if not version or not need.specifier.contains(version, prereleases=True):
                return f"it has {need.name} {version}" if version else f"it was not made with {need.name}"
        return None

    def obstacle(self, candidate: Candidate) -> str | None:
        # Whatever holds on every machine was settled by the checks that it passed.
        anywhere = self.matrix.problems(candidate.stack, Hardware())
        if problems := [p for p in self.matrix.problems(candidate.stack, self.machine) if p not in anywhere]:
            return "this host cannot run it. " + " ".join(problem.message for problem in problems)
        table = load_ops()
        if not self.request.gpus and (lacking := set(table.cpu_flags) - host.cpu_flags()):
            return f"this host cannot run it. Its ops need an {table.cpu} CPU, with {', '.join(sorted(lacking))}."
        return None

    def rank(self, candidate: Candidate) -> tuple[object, ...]:
        """Higher is better."""
        stack, certificate = candidate.stack, candidate.certificate
        mine = {gpu.capability for gpu in self.machine.gpus}
        return (
            rank(certificate.level),
            len(mine.intersection(gpu.capability for gpu in certificate.tested_gpus)),
            key(stack.torch),
            stack.torch_cuda == stack.cuda,
            key(stack.cuda),
            candidate.created,
            certificate.date,
        )


def _created(registry: Registry, config_digest: str) -> str:
    try:
        return str(json.loads(registry.blob(config_digest))["created"])
    except (ValueError, KeyError, TypeError):
        return ""


def _certificate(registry: Registry, artifact: str, config_digest: str) -> Certificate:
    manifest = registry.manifest(artifact)
    if not (manifest and manifest.contents.layers):
        raise Refused("its certificate is listed, and is not there")
    text = registry.blob(manifest.contents.layers[0].digest).decode(errors="replace")
    certificate = parse_certificate(text, source="its certificate")  # which grades it afresh
    if certificate.subject.image_digest != config_digest:
        raise Refused("its certificate is for another image, so the tag was moved or the image replaced")
    return certificate


def _candidates(registry: Registry, tag: str, manifest: Manifest) -> list[Candidate] | str:
    """Or why there are none."""
    config, reason = manifest.contents.config, "it has no certificate"
    candidates: list[Candidate] = []
    if not config:
        return reason
    for artifact in registry.referrers(manifest.digest, CERTIFICATE):
        try:
            found = _certificate(registry, artifact, config.digest)
        except (BadInput, Refused) as error:
            reason = error.message
            continue
        if found.stack:
            created = candidates[0].created if candidates else _created(registry, config.digest)
            candidates.append(
                Candidate(tag, manifest.digest, config.digest, created, artifact, found, found.stack)
            )
    return candidates or reason


def _survey(registry: Registry) -> dict[str, list[Candidate] | str]:
    """Each image once, under its shortest tag."""
    pin = registry.repository.pin
    tags = [pin] if pin else [tag for tag in registry.tags() if not tag.startswith(("sha256-", "base-cuda"))]
    tags.sort(key=len)
    manifests = process.together([functools.partial(registry.manifest, tag) for tag in tags], workers=8)
    images: dict[Manifest, str] = {}
    for tag, manifest in zip(tags, manifests, strict=True):
        if manifest:
            images.setdefault(manifest, tag)
    tasks = [functools.partial(_candidates, registry, tag, manifest) for manifest, tag in images.items()]
    return dict(zip(images.values(), process.together(tasks, workers=8), strict=True))


def _refusal(registry: Registry, near: dict[str, str], others: dict[str, str], low: bool) -> Refused:
    where = (
        registry.repository.at(registry.repository.pin) if registry.repository.pin else registry.repository
    )
    reasons = list((near or others).items())
    if not reasons:
        return Refused(f"There is no image at {where}.", hint="`envbuilder push` publishes one.")
    lines = "".join(f"\n  - {tag}: {reason}" for tag, reason in reasons[:_SHOWN])
    more = f"\n  and {len(reasons) - _SHOWN} more" if len(reasons) > _SHOWN else ""
    hint = "Certify it on a GPU and push again, or accept it with --require compiled." if low else None
    return Refused(f"No image at {where} will do:{lines}{more}", hint=hint)


def choose(registry: Registry, criteria: Criteria, cosign: Cosign | None) -> tuple[Candidate, Sequence[str]]:
    """The best candidate, and a line on each image that was passed over for want of a sound certificate."""
    survey = _survey(registry)
    unsound = {tag: found for tag, found in survey.items() if isinstance(found, str)}
    candidates = [candidate for found in survey.values() if not isinstance(found, str) for candidate in found]
    near: dict[str, str] = {}
    others, low = {}, False
    signed = functools.cache(lambda digest: not cosign or cosign.is_signed(registry.connection, digest))
    passing = [candidate for candidate in candidates if rank(candidate.certificate.level)]
    for candidate in (
        *sorted(passing, key=criteria.rank, reverse=True),
        *(o for o in candidates if o not in passing),
    ):
        level = candidate.certificate.level
        if reason := criteria.lacks(candidate):
            others[candidate.tag] = reason
        elif reason := criteria.obstacle(candidate):
            near.setdefault(candidate.tag, reason)
        elif not meets(level, criteria.level):
            low |= level == "compiled"
            why = ": no GPU has certified it" if level == "compiled" else ""
            near.setdefault(candidate.tag, f"its level is {level}, and {criteria.level} is required{why}")
        elif not signed(candidate.digest):
            near.setdefault(candidate.tag, "it has no signature of this key")
        elif not signed(candidate.artifact):
            near.setdefault(
                candidate.tag, f"its certificate of the level {level} has no signature of this key"
            )
        else:
            return candidate, [
                f"{tag} was passed over: {reason}" for tag, reason in list(unsound.items())[:_SHOWN]
            ]
    raise _refusal(registry, {**near, **unsound} if near else {}, {**unsound, **others}, low)
