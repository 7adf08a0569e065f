"""What `pull` picks and refuses, in a real registry. These images have a layer that is never fetched."""

import json
import os

import pytest

from envbuilder import host
from envbuilder.certificate.model import Check
from envbuilder.matrix import Extras, Gpu, Hardware, Request, load_matrix
from envbuilder.publish.connection import connect
from envbuilder.publish.registry import CERTIFICATE, CONFIG, Registry, describe, manifest_of
from envbuilder.publish.selection import Criteria, choose
from envbuilder.support.errors import Refused
from tests.image.support import ROW, small_lock
from tests.publish.support import A100, H100, certificate_for

LAYER = describe("application/vnd.oci.image.layer.v1.tar+gzip", b"layer")
NEWER = "torch2.8.0-cu128-cuda12.8-py3.11"


@pytest.fixture
def registry(repository, front):
    with connect(repository) as connection:
        yield Registry(connection)
    assert not [path for method, path in front.requests if method == "GET" and LAYER.digest in path]


def add_image(registry, tag, created="2026-01-01"):
    config = registry.put_bytes(
        CONFIG, json.dumps({"created": created, "salt": os.urandom(4).hex()}).encode()
    )
    manifest = manifest_of(
        config=config.fields(), layers=[registry.put_bytes(LAYER.mediaType, b"layer").fields()]
    )
    registry.put_manifest(manifest, tag)
    return manifest


def vouch(registry, image, gpu=None, *, row=ROW, subject=None, edit=str, **changes):
    certificate = certificate_for((subject or image).contents.config.digest, small_lock(row), gpu, **changes)
    return registry.attach(image, CERTIFICATE, "certificate.json", edit(certificate.to_json()).encode())


def pick(registry, *gpus, driver="580.65.06", level="certified", **request):
    hardware = Hardware(gpus=gpus, driver=driver if gpus else None, glibc="2.17")
    return choose(registry, Criteria(load_matrix(), Request(**request), hardware, level), None)[0]


def test_the_best_image_for_the_request_and_the_gpu(registry):
    dates = {
        "on-h100": "2026-01-01",
        "on-a100": "2026-02-01",
        "unproven": "2026-03-01",
        "newer": "2025-01-01",
    }
    images = {tag: add_image(registry, tag, created) for tag, created in dates.items()}
    vouch(registry, images["on-h100"], H100)
    vouch(registry, images["on-a100"], A100, versions={"peft": "0.12.0"})
    vouch(registry, images["unproven"])
    vouch(registry, images["newer"], A100, row=NEWER)
    assert pick(registry, H100, torch="2.4").digest == images["on-h100"].digest
    assert pick(registry, A100, torch="2.4", level="compiled").tag == "on-a100"
    assert pick(registry, A100).tag == "newer"
    assert pick(registry, A100, torch="2.4", gpus=("h100",)).tag == "on-h100"
    assert pick(registry, H100, extras=Extras(wheels=("PEFT>=0.10", "x; os_name == 'nt'"))).tag == "on-a100"
    with pytest.raises(Refused, match=r"on-a100: it has peft 0\.12\.0"):
        pick(registry, extras=Extras(wheels=("peft>=1",)))
    with pytest.raises(Refused, match=f"newer: it is {NEWER}"):
        pick(registry, torch="2.5")
    vouch(registry, images["on-a100"], H100)  # certificates add up, and then the later image wins
    assert pick(registry, H100, torch="2.4").tag == "on-a100"


def test_an_empty_repository_and_a_missing_certificate(registry):
    with pytest.raises(Refused, match="There is no image at"):
        pick(registry)
    add_image(registry, ROW)
    with pytest.raises(Refused, match="it has no certificate"):
        pick(registry, level="compiled")


def test_a_moved_tag(registry):
    good = add_image(registry, ROW)
    vouch(registry, good, H100)
    other = add_image(registry, ROW)
    with pytest.raises(Refused, match="it has no certificate"):
        pick(registry)
    vouch(registry, other, H100, subject=good)
    with pytest.raises(Refused, match="its certificate is for another image"):
        pick(registry)


def test_a_level_that_is_too_low_forged_or_failed(registry):
    image = add_image(registry, ROW)
    vouch(registry, image, H100, checks=(Check(name="gpu", status="failed", seconds=0),))
    with pytest.raises(Refused, match="its level is failed"):
        pick(registry, level="compiled")
    vouch(registry, image)
    vouch(registry, image, edit=lambda text: text.replace('"level": "compiled"', '"level": "certified"'))
    with pytest.raises(Refused, match="no GPU has certified it") as raised:
        pick(registry)
    assert "--require compiled" in raised.value.hint
    assert pick(registry, level="compiled").certificate.level == "compiled"


def test_a_host_that_cannot_run_it(registry, monkeypatch):
    vouch(registry, add_image(registry, ROW), H100)
    with pytest.raises(Refused, match=r"this host cannot run it.*does not serve the Tesla T4"):
        pick(registry, Gpu(name="Tesla T4", capability="7.5"))
    with pytest.raises(Refused, match=r"this host cannot run it.*needs driver 525"):
        pick(registry, A100, driver="470.82.01")
    monkeypatch.setattr(host, "cpu_flags", frozenset)
    with pytest.raises(Refused, match=r"this host cannot run it.*avx2"):
        pick(registry, H100)


def test_content_that_differs_from_its_digest(registry, front):
    image = add_image(registry, ROW)
    blob = registry.manifest(vouch(registry, image)).contents.layers[0].digest
    better = certificate_for(image.contents.config.digest, small_lock(), H100)
    front.swap[f"/v2/{registry.repository.path}/blobs/{blob}"] = better.to_json().encode()
    with pytest.raises(Refused, match="serves other content under the digest"):
        pick(registry)


def test_a_registry_with_the_referrers_api_gets_no_extra_tag(registry, front):
    front.referrers = {}
    image = add_image(registry, ROW)
    vouch(registry, image, H100)
    assert registry.tags() == [ROW]
    assert pick(registry).digest == image.digest
