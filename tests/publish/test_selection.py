"""What `pull` picks and refuses, in a real registry. These images have a layer that is never fetched."""

import pytest

from envbuilder import host
from envbuilder.certificate.model import Check
from envbuilder.image.oci import describe
from envbuilder.image.sbom import sbom
from envbuilder.matrix import Extras, Gpu, Hardware, Request, load_matrix
from envbuilder.publish.attachments import CERTIFICATE, SBOM, attach
from envbuilder.publish.registry import Registry
from envbuilder.publish.selection import Criteria, choose
from envbuilder.support.errors import Refused, Unavailable
from tests.image.support import ROW, conda, small_lock
from tests.publish.support import A100, H100, LAYER, add_image, attach_as_the_first_release, certificate_for

NEWER = "torch2.8.0-cu128-cuda12.8-py3.11"


@pytest.fixture
def registry(repository, front):
    yield Registry(repository, writing=True)
    assert not [path for method, path in front.requests if method == "GET" and LAYER["digest"] in path]


def vouch(registry, image, gpu=None, *, row=ROW, subject=None, edit=str, how=attach, **changes):
    certificate = certificate_for((subject or image).config_digest, small_lock(row), gpu, **changes)
    how(registry, image, CERTIFICATE, body := edit(certificate.to_json()).encode())
    return describe("", body)["digest"]


def pick(registry, *gpus, driver="580.65.06", level="certified", **request):
    hardware = Hardware(gpus=gpus, driver=driver if gpus else None, glibc="2.17")
    return choose(
        Registry(registry.repository), Criteria(load_matrix(), Request(**request), hardware, level), None
    )[0]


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
    blob = vouch(registry, image)
    better = certificate_for(image.config_digest, small_lock(), H100)
    front.swap[f"/v2/{registry.repository.path}/blobs/{blob}"] = better.to_json().encode()
    with pytest.raises(Unavailable, match="mismatch"):
        pick(registry)


@pytest.mark.parametrize("referrers", [None, {}])
def test_a_certificate_that_the_first_release_pushed(registry, front, referrers):
    front.referrers = referrers
    image = add_image(registry, ROW)
    vouch(registry, image, H100, how=attach_as_the_first_release)
    assert pick(registry).digest == image.digest


def test_a_pull_reads_one_manifest_however_many_images_there_are(registry, front):
    for day in range(1, 5):
        image = add_image(registry, f"{ROW}-{day}", f"2026-01-0{day}")
        vouch(registry, image, H100)
    vouch(registry, add_image(registry, NEWER), H100, row=NEWER, how=attach_as_the_first_release)
    front.requests.clear()
    assert pick(registry, torch="2.4").digest == image.digest
    assert front.manifest_reads() == 1


def test_conda_extras_choose_an_image_too(registry):
    for tag, created, more in (
        ("with", "2026-01-01", [conda("ffmpeg", "7.1", "extras")]),
        ("without", "2026-02-01", []),
    ):
        image = add_image(registry, tag, created)
        vouch(registry, image, H100)
        attach(registry, image, SBOM, sbom(small_lock(conda_extras=more), image.config_digest, {}))
    assert pick(registry, extras=Extras(conda=("ffmpeg>=7",))).tag == "with"
    with pytest.raises(Refused, match="with: it was not made with conda's ffmpeg=6"):
        pick(registry, extras=Extras(conda=("ffmpeg=6",)))
