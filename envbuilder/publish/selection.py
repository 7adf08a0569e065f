"""Which of a repository's images suits a request and this host. Registries limit the reads of manifests, so
the choice is made from tags and certificates, and only the chosen image's manifest is read.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuilder import host
from envbuilder.certificate.evidence import meets, parse_certificate, rank
from envbuilder.certificate.model import Certificate
from envbuilder.image.oci import DIGEST
from envbuilder.image.sbom import lacking_conda
from envbuilder.lock.ops import load_ops
from envbuilder.matrix import Hardware, Matrix, Request, Stack, satisfies
from envbuilder.matrix.request import accepts, parse_driver, requested
from envbuilder.matrix.versions import key
from envbuilder.publish.attachments import CERTIFICATE, SBOM, attached
from envbuilder.publish.registry import Registry
from envbuilder.publish.signing import Cosign
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Refused

_SHOWN = 12
_NOT_STACKS = ("sha256-", "base-cuda", f"{CERTIFICATE.name}-", f"{SBOM.name}-")


@dataclass(frozen=True)
class Candidate:
    """One certificate, and the image that it really is for."""

    tag: str
    digest: str  # of the image's manifest
    config_digest: str
    created: str
    blob: str  # the certificate's digest
    artifact: str  # the tag or digest of the manifest that holds it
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

    def rules_out(self, tag: str) -> bool:
        """By its name alone."""
        named, wanted = re.match(r"torch(\d+(?:\.\d+)*)-cu", tag), requested(self.request).get("torch")
        return bool(named and wanted and not accepts("torch", wanted, named[1]))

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


def _candidates(registry: Registry, tag: str, image: str) -> list[Candidate] | str:
    """Or why there are none."""
    candidates, reason = [], "it has no certificate"
    created = functools.cache(functools.partial(_created, registry))
    for blob, artifact in attached(registry, image, CERTIFICATE).items():
        try:  # which grades it afresh
            found = parse_certificate(registry.blob(blob).decode(errors="replace"), source="its certificate")
        except (BadInput, Refused) as error:
            reason = error.message
            continue
        if found.stack and re.fullmatch(DIGEST, config := found.subject.image_digest or ""):
            candidates.append(
                Candidate(tag, image, config, created(config), blob, artifact, found, found.stack)
            )
    return candidates or reason


def _survey(registry: Registry, tags: list[str]) -> dict[str, list[Candidate] | str]:
    """Each image once, under its shortest tag."""
    tags = sorted(tags, key=len)
    digests = process.together([functools.partial(registry.resolve, tag) for tag in tags], workers=8)
    images: dict[str, str] = {}
    for tag, digest in zip(tags, digests, strict=True):
        if digest:
            images.setdefault(digest, tag)
    tasks = [functools.partial(_candidates, registry, tag, digest) for digest, tag in images.items()]
    return dict(zip(images.values(), process.together(tasks, workers=8), strict=True))


def _lacks_conda(registry: Registry, candidate: Candidate, specs: Sequence[str]) -> str | None:
    """A certificate lists no conda packages, and the SBOM does."""
    if not specs:
        return None
    bills = map(registry.blob, attached(registry, candidate.digest, SBOM))
    lacking = lacking_conda(next(bills, b""), specs)
    return f"it was not made with conda's {', '.join(lacking)}" if lacking else None


def _unsigned(registry: Registry, candidate: Candidate, cosign: Cosign) -> str | None:
    if not cosign.is_signed(registry, candidate.digest):
        return "it has no signature of this key"
    artifact = registry.manifest(candidate.artifact)  # anyone who can write may point a tag at a signed one
    holds_it = [blob["digest"] for blob in artifact.blobs[1:]] == [candidate.blob]
    if not (holds_it and cosign.is_signed(registry, artifact.digest)):
        return f"its certificate of the level {candidate.certificate.level} has no signature of this key"
    return None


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
    pin = registry.repository.pin
    tags = [pin] if pin else [tag for tag in registry.tags if not tag.startswith(_NOT_STACKS)]
    others = {tag: "it has another torch" for tag in tags if criteria.rules_out(tag)}
    survey = _survey(registry, [tag for tag in tags if tag not in others])
    unsound = {tag: found for tag, found in survey.items() if isinstance(found, str)}
    candidates = [candidate for found in survey.values() if not isinstance(found, str) for candidate in found]
    near: dict[str, str] = {}
    low = False
    for candidate in sorted(candidates, key=criteria.rank, reverse=True):
        tag, level = candidate.tag, candidate.certificate.level
        if reason := criteria.lacks(candidate) or _lacks_conda(
            registry, candidate, criteria.request.extras.conda
        ):
            others[tag] = reason
        elif reason := criteria.obstacle(candidate):
            near.setdefault(tag, reason)
        elif not meets(level, criteria.level):
            low |= level == "compiled"
            why = ": no GPU has certified it" if level == "compiled" else ""
            near.setdefault(tag, f"its level is {level}, and {criteria.level} is required{why}")
        elif registry.manifest(candidate.digest).config_digest != candidate.config_digest:
            unsound[tag] = "its certificate is for another image, so the tag was moved or the image replaced"
        elif cosign and (reason := _unsigned(registry, candidate, cosign)):
            near.setdefault(tag, reason)
        else:
            notes = [
                f"{other} was passed over: {reason}" for other, reason in unsound.items() if other != tag
            ]
            return candidate, notes[:_SHOWN]
    # What was ruled out by its name says least, so it comes last.
    raise _refusal(
        registry, {**near, **unsound} if near else {}, unsound | dict(reversed(others.items())), low
    )
