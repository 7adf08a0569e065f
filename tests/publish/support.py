"""Certificates for images that were never checked. They go no further than a test's own registry."""

import base64
import functools
import json
import os
from pathlib import Path

from envbuilder.certificate.evidence import grade, read_certificate
from envbuilder.certificate.levels import CHECK_SETS
from envbuilder.certificate.model import Check, Subject
from envbuilder.image.oci import CONFIG, MANIFEST, Manifest, describe
from envbuilder.matrix import Gpu

A100, H100 = Gpu(name="NVIDIA A100", capability="8.0"), Gpu(name="NVIDIA H100", capability="9.0")
LAYER = describe("application/vnd.oci.image.layer.v1.tar+gzip", b"layer")


@functools.cache
def _stored():
    return read_certificate(Path(__file__).parents[1] / "certify/stored/schema-1.json")


def certificate_for(config_digest, lock, gpu=None, **changes):
    stored = _stored()
    fields = {"subject": Subject(kind="image", image_digest=config_digest), "lock_digest": lock.digest}
    fields["stack"] = lock.stack
    if gpu:
        on_gpu = [Check(name=name, status="passed", seconds=0) for name in CHECK_SETS[1].on_gpu]
        host = stored.host.model_copy(update={"gpu_present": True, "gpus": (gpu,), "driver": "580.65.06"})
        fields |= {"host": host, "tested_gpus": (gpu,), "checks": (*stored.checks, *on_gpu)}
    draft = stored.model_copy(update=fields | changes)
    return draft.model_copy(update={"level": grade(draft)})


def log_in(folder, host, entry):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"auths": {host: entry}}))


def password(text):
    return {"auth": base64.b64encode(f"ada:{text}".encode()).decode()}


def add_image(registry, tag, created="2026-01-01"):
    config = json.dumps({"created": created, "salt": os.urandom(4).hex()}).encode()
    manifest = Manifest.of(config=describe(CONFIG, config), layers=[LAYER])
    registry.put(manifest, tag, config, b"layer")
    return manifest


def attach_as_the_first_release(registry, image, kind, body):
    """A referrer with no tag."""
    layer = describe(kind.media_type, body) | {
        "annotations": {"org.opencontainers.image.title": kind.filename}
    }
    config, subject = describe("application/vnd.oci.empty.v1+json", b"{}"), describe(MANIFEST, image.body)
    manifest = Manifest.of(artifactType=kind.media_type, config=config, layers=[layer], subject=subject)
    registry.put(manifest, None, b"{}", body)
