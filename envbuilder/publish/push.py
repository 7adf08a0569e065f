"""`push`: the image, then what vouches for it, and only then a tag."""

from dataclasses import dataclass
from pathlib import Path

from envbuilder.certificate.evidence import meets, read_certificate
from envbuilder.certificate.model import Certificate
from envbuilder.certify import containers
from envbuilder.image import engine, labels, layers
from envbuilder.image.build import LOCAL_NAME, fixed_tag
from envbuilder.image.oci import Manifest, describe, packed
from envbuilder.image.sbom import sbom
from envbuilder.lock.file import LOCK_NAME, read_lock
from envbuilder.lock.model import NATIVE, Lock
from envbuilder.publish.attachments import CERTIFICATE, SBOM, attach, tag_referrers
from envbuilder.publish.reference import Repository
from envbuilder.publish.registry import Registry, Rejected
from envbuilder.publish.signing import Cosign
from envbuilder.support.errors import BadInput, Refused, Unavailable
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder


@dataclass(frozen=True)
class Pushed:
    image: str  # by digest
    tags: tuple[str, ...]
    level: str
    certificates: int  # on the image now, this one among them
    signed: bool
    base: str | None


@dataclass(frozen=True)
class _Claim:
    """A certificate that is good enough, and the image that it names."""

    certificate: Certificate
    config_digest: str
    stack_id: str


def _claim(folder: Path, required: str) -> _Claim:
    path = Folder(folder).certificate_file
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.", hint="Give the --out of `envbuilder make --image`.")
    make = (
        f"Run `envbuilder make --image --out {folder}`, or `envbuilder certify docker://REF --out {folder}`."
    )
    if not path.exists():
        raise Refused(f"{folder} has no certificate, so there is nothing that may be pushed.", hint=make)
    certificate = read_certificate(path)
    if not certificate.subject.image_digest:
        raise Refused(f"{path} is for an {certificate.subject.kind}, not for an image.", hint=make)
    if not meets(certificate.level, required):
        hint = "Certify it on a GPU, or publish it as it is with --require compiled."
        raise Refused(
            f"The image's level is {certificate.level}, and {required} is required.",
            hint=hint
            if certificate.level == "compiled"
            else "Only a full run of the checks that passes counts.",
        )
    if not certificate.stack:
        raise Refused(f"{path} is for an image with no lock, which envbuilder did not build.", hint=make)
    if (folder / LOCK_NAME).exists() and read_lock(folder / LOCK_NAME).digest != certificate.lock_digest:
        raise Refused(f"{path} is for an image of another lock than the one in {folder}.", hint=make)
    return _Claim(certificate, certificate.subject.image_digest, certificate.stack.id)


def _local(claim: _Claim) -> tuple[engine.Image, Lock]:
    if not (image := engine.find(claim.config_digest, claim.stack_id)):
        raise Refused(
            f"The certificate is for the image {claim.config_digest[:19]}, which neither Docker nor the "
            "repository has.",
            hint="A rebuilt image is another image. Run `envbuilder make --image` again to build and check one.",
        )
    lock = containers.lock_in(image)
    if not lock or (lock.digest, lock.stack) != (claim.certificate.lock_digest, claim.certificate.stack):
        raise Refused("The certificate is for another lock than the one in the image.")
    if lock.ops.cpu == NATIVE:
        raise Refused(
            "The image's ops were compiled with --native, and could crash on the CPU that pulls it."
        )
    return image, lock


def _published(registry: Registry, claim: _Claim) -> Manifest | None:
    """The image, if an earlier push completed. Then another certificate needs no Docker."""
    manifest = registry.manifest(fixed_tag(claim.stack_id, claim.config_digest))
    return manifest if manifest.config_digest == claim.config_digest else None


def _upload(registry: Registry, image: engine.Image, reporter: Reporter) -> Manifest:
    """With no tag. `docker push` would write one, before a certificate can refer to the image."""
    with reporter.step("Upload the layers") as step, packed(image, step) as (manifest, blobs):
        registry.put(manifest, None, *blobs)
    return manifest


def _upload_with_sbom(registry: Registry, claim: _Claim, reporter: Reporter) -> Manifest:
    if registry.denial and not registry.tags and not engine.find(claim.config_digest, claim.stack_id):
        raise registry.denial  # the repository may well have the image
    image, lock = _local(claim)
    bill = sbom(lock, claim.config_digest, image.labels)
    registry.check_writable(bill)
    manifest = _upload(registry, image, reporter)
    attach(registry, manifest, SBOM, bill)
    return manifest


def _move(registry: Registry, manifest: Manifest, tag: str, reporter: Reporter) -> list[str]:
    """The tag, unless the registry will not let it move."""
    try:
        registry.put(manifest, tag)
    except Rejected as error:
        if not registry.resolve(tag):
            raise
        reporter.say(f"note: the tag {tag} stays on its earlier image. {error.message}")
        return []
    return [tag]


def _base(claim: _Claim) -> tuple[engine.Image, str]:
    image, lock = _local(claim)
    tag = layers.base_tag(lock)
    base = engine.inspect(f"{LOCAL_NAME}:{tag}")
    if not base or image.layers[: len(base.layers)] != base.layers or labels.STACK in base.labels:
        raise Refused(
            f"Docker has no {LOCAL_NAME}:{tag} that this image was built on.",
            hint="Use --with-base on the machine that built the image.",
        )
    return base, tag


def _publish(
    registry: Registry, claim: _Claim, cosign: Cosign | None, with_base: bool, reporter: Reporter
) -> Pushed:
    base = _base(claim) if with_base else None
    earlier = _published(registry, claim)
    manifest = earlier or _upload_with_sbom(registry, claim, reporter)
    with reporter.step("Attach the certificate" + (", and sign" if cosign else "")):
        if earlier:
            tag_referrers(registry, manifest.digest, SBOM)
        others = tag_referrers(registry, manifest.digest, CERTIFICATE)
        body = claim.certificate.to_json().encode()
        attached = attach(registry, manifest, CERTIFICATE, body)
        # The certificate too, or anyone who can write to the registry could raise a signed image's level.
        if cosign:
            cosign.sign(registry, manifest.digest)
            cosign.sign(registry, attached)
    # A certificate for an older image does not move the stack's tag back. The fixed tag comes last: it marks the end.
    tags = [] if earlier else _move(registry, manifest, claim.stack_id, reporter)
    tags.append(fixed_tag(claim.stack_id, claim.config_digest))
    if not earlier:
        registry.put(manifest, tags[-1])
    moved = _move(registry, _upload(registry, base[0], reporter), base[1], reporter) if base else []
    repository = registry.repository
    return Pushed(
        image=repository.at(manifest.digest),
        tags=tuple(map(repository.at, tags)),
        level=claim.certificate.level,
        certificates=len({*others, describe("", body)["digest"]}),
        signed=bool(cosign),
        base=repository.at(moved[0]) if moved else None,
    )


def push(
    folder: Path,
    repository: Repository,
    reporter: Reporter,
    *,
    required: str = "certified",
    key: str | None = None,
    with_base: bool = False,
) -> Pushed:
    if repository.pin:
        raise BadInput(f"push chooses the tags itself. Give the repository alone: {repository}")
    claim = _claim(folder, required)
    cosign = Cosign(key, "sign") if key is not None else None
    registry = Registry(repository, writing=True)
    try:
        return _publish(registry, claim, cosign, with_base, reporter)
    except Unavailable as error:
        raise Unavailable(
            f"The push did not finish. {error.message}",
            hint=f"No tag points at an image without its certificate. {error.hint or ''}".strip(),
        ) from None
