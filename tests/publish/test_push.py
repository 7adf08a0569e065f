"""push and pull with the real engine, registry and cosign, on an image that holds a shell and a lock."""

import dataclasses
import io
import json
import os
import re
import shutil
import tarfile
from types import SimpleNamespace

import pytest

from envbuilder.certificate.model import Subject
from envbuilder.image import engine
from envbuilder.image.oci import CONFIG, MANIFEST
from envbuilder.inside.layout import IMAGE_PREFIX
from envbuilder.lock.file import format_lock
from envbuilder.matrix import Hardware, Request, load_matrix
from envbuilder.publish.attachments import CERTIFICATE, SBOM, attached
from envbuilder.publish.pull import pull
from envbuilder.publish.push import push
from envbuilder.publish.reference import parse_repository
from envbuilder.publish.registry import Registry
from envbuilder.publish.selection import Criteria, choose
from envbuilder.publish.signing import Cosign
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Refused, Unavailable
from envbuilder.support.progress import Reporter
from envbuilder.workflow.folder import Folder
from tests.image import support
from tests.image.support import PASSWORD, ROW, sh, small_lock
from tests.publish.front import Front
from tests.publish.support import (
    A100,
    H100,
    LAYER,
    add_image,
    attach_as_the_first_release,
    certificate_for,
    log_in,
    password,
)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    support.need_engine()
    lock, path = small_lock(), tmp_path_factory.mktemp("image") / "root.tar"
    programs = {f"/bin/{name}": shutil.which(name) for name in ("sh", "cat")}
    libraries = set(re.findall(r"(/\S+) \(0x", sh("ldd", *programs.values())))
    with tarfile.open(path, "w", dereference=True) as tar:
        for name, source in {**programs, **{library: library for library in libraries}}.items():
            tar.add(source, name)
        text = format_lock(lock).encode()
        entry = tarfile.TarInfo(f"{IMAGE_PREFIX[1:]}/share/envbuilder/conda-lock.yml")
        entry.size = len(text)
        tar.addfile(entry, io.BytesIO(text))
    name = f"envbuilder-test:{os.getpid()}"
    sh("docker", "import", f"--change=LABEL envbuilder.stack={ROW}", path, name)
    found = engine.inspect(name)
    yield SimpleNamespace(lock=lock, found=found, digest=engine.config_digest(found), root=path)
    sh("docker", "rmi", "--force", found.id)


@pytest.fixture
def folder(image, tmp_path):
    def certified(gpu=None, **changes):
        path = tmp_path / os.urandom(3).hex()
        Folder(path).save_certificate(certificate_for(image.digest, image.lock, gpu, **changes))
        return path

    return certified


def criteria(level="certified"):
    return Criteria(load_matrix(), Request(torch="2.4", cuda="12.4"), Hardware(), level)


def test_an_image_comes_back_by_digest_with_its_certificates(image, folder, repository):
    pushed = push(folder(), repository, Reporter(), required="compiled")
    assert pushed.tags == (f"{repository}:{ROW}", f"{repository}:{ROW}-{image.digest[7:19]}")
    with pytest.raises(Refused, match="no GPU has certified it"):
        pull(repository, criteria(), Reporter())
    counts = [push(folder(gpu), repository, Reporter()).certificates for gpu in (A100, H100, H100)]
    assert counts == [2, 3, 3]
    pulled = pull(repository, criteria(), Reporter())
    assert (pulled.image, pulled.certificate.level) == (pushed.image, "certified")
    assert pulled.command.startswith("docker run ")
    assert engine.config_digest(engine.inspect(pulled.image)) == image.digest

    listed = json.loads(sh("oras", "discover", "--plain-http", "--format=json", pushed.image))
    referrers = listed.get("manifests") or listed["referrers"]
    assert [entry["artifactType"] for entry in referrers] == [SBOM.media_type, *[CERTIFICATE.media_type] * 3]
    out = folder()
    sh("oras", "pull", "--plain-http", "--output", out, repository.at(referrers[0]["digest"]))
    components = json.loads((out / "sbom.cdx.json").read_text())["components"]
    assert {one["hashes"][0]["content"] for one in components} == {one.sha256 for one in image.lock.packages}
    assert "pkg:conda/python@3.11.9?build=h0_1&channel=conda-forge&subdir=linux-64&type=conda" in str(
        components
    )


def test_what_push_refuses_never_reaches_the_registry(image, folder, repository, front, tmp_path):
    stale = folder(H100)
    (stale / "conda-lock.yml").write_text(format_lock(small_lock(fsspec="1.0")))
    refusals = {
        "has no certificate": tmp_path,
        "level is compiled, and certified is required": folder(),
        "level is failed": folder(H100, checks=()),
        "level is none": folder(H100, scope="quick"),
        "for an environment": folder(H100, subject=Subject(kind="environment")),
        "neither Docker nor": folder(H100, subject=Subject(kind="image", image_digest=f"sha256:{'1' * 64}")),
        "another lock than the one in the image": folder(H100, lock_digest="v1-sha256:0"),
        "another lock than the one in /": stale,
    }
    for message, path in refusals.items():
        with pytest.raises(Refused, match=message):
            push(path, repository, Reporter())
    with pytest.raises(BadInput, match="chooses the tags itself"):
        push(folder(H100), dataclasses.replace(repository, pin="latest"), Reporter())
    with pytest.raises(BadInput, match="is not a file"):
        push(folder(H100), repository, Reporter(), key="")
    assert {method for method, _ in front.requests} <= {"GET", "HEAD"}


@pytest.mark.slow
def test_a_push_cut_at_any_write_leaves_no_tag_without_a_certificate(folder, repository, front):
    certified = folder(H100)
    push(certified, repository, Reporter())
    writes = sum(method in ("PUT", "PATCH") for method, _ in front.requests)
    tagged = []
    for allowed in range(2, writes):
        target = dataclasses.replace(repository, path=f"{repository.path}-{allowed}")
        front.writes_left = allowed
        with pytest.raises(Unavailable, match="The push did not finish"):
            push(certified, target, Reporter())
        front.writes_left = None
        registry = Registry(target)
        tags = [tag for tag in registry.tags if tag.startswith(ROW)]
        assert all(attached(registry, registry.resolve(tag), CERTIFICATE) for tag in tags)
        tagged.append(len(tags))
    assert tagged == [0] * (writes - 3) + [1]
    assert len(push(certified, target, Reporter()).tags) == 2  # the same command finishes it


GITLAB = {MANIFEST, CONFIG, SBOM.media_type, "application/octet-stream", "application/vnd.oci.empty.v1+json"}
GITLAB |= {"application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.layer.v1.tar+gzip"}
SERVICES = {
    "gitlab": {"media_types": GITLAB},
    "quay": {"tokens": True, "made_by_push": set()},
    "artifactory": {"missing": 403},
    "immutable": {"immutable": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("service", SERVICES)
def test_a_first_push_a_second_certificate_and_a_choice(service, folder, repository, front, tmp_path):
    vars(front).update(SERVICES[service])
    log_in(tmp_path / "docker", front.host, password(PASSWORD))
    pushed = push(folder(), repository, Reporter(), required="compiled")
    certified = folder(H100)
    assert [push(certified, repository, Reporter()).certificates for _ in range(2)] == [2, 2]
    assert choose(Registry(repository), criteria(), None)[0].digest == pushed.image.partition("@")[2]


def test_a_refusal_keeps_the_registrys_detail_and_a_wrong_log_in_packs_nothing(
    folder, repository, front, tmp_path, capsys
):
    front.tokens = True
    log_in(tmp_path / "docker", front.host, password("wrong-horse"))
    with pytest.raises(Unavailable) as raised:
        push(folder(H100), repository, Reporter())
    assert f"docker login {front.host}" in raised.value.hint
    assert "Upload" not in capsys.readouterr().err
    front.tokens, front.media_types = False, {MANIFEST, CONFIG}
    with pytest.raises(Unavailable, match=r"unknown media type: .*gzip"):
        push(folder(H100), repository, Reporter())


def test_where_tags_are_immutable_a_rows_second_image_gets_its_own(image, folder, repository, front):
    front.immutable = True
    add_image(Registry(repository), ROW)
    assert push(folder(H100), repository, Reporter()).tags == (f"{repository}:{ROW}-{image.digest[7:19]}",)


@pytest.mark.slow
def test_garbage_collection_leaves_certificates_old_and_new(image, folder, tmp_path):
    with support.registry(tmp_path / "registry", on_disk=True) as host:
        repository = parse_repository(f"{host}/training")
        push(folder(), repository, Reporter(), required="compiled")
        registry, old = Registry(repository), certificate_for(image.digest, image.lock, A100)
        attach_as_the_first_release(registry, registry.manifest(ROW), CERTIFICATE, old.to_json().encode())
        assert push(folder(H100), repository, Reporter()).certificates == 3
        support.collect_garbage(tmp_path / "registry")
        pulled = pull(
            repository, dataclasses.replace(criteria(), hardware=Hardware(gpus=(A100,))), Reporter()
        )
        assert pulled.certificate.tested_gpus == (A100,)
        registry = Registry(repository)
        assert all(map(registry.blob, attached(registry, registry.resolve(ROW), SBOM)))
        assert push(folder(H100, seconds=1), repository, Reporter()).certificates == 4


def test_a_flag_that_cosigns_help_hides_is_still_given(tmp_path, monkeypatch, repository):
    """As cosign 3.1 does. It refuses a flag that it does not have."""
    script = f'case "$*" in *signing-config*) exit 1 ;; *--help) ;; *) echo "$@" >{tmp_path}/asked ;; esac'
    support.program_on_path(tmp_path / "bin", monkeypatch, "cosign", script)
    assert Cosign("env://KEY", "verify").is_signed(Registry(repository), LAYER["digest"])
    assert "--new-bundle-format=false" in (tmp_path / "asked").read_text()


def test_layers_that_the_repository_has_are_not_sent_again(image, folder, repository, front):
    push(folder(H100), repository, Reporter())
    twin = sh("docker", "import", f"--change=LABEL envbuilder.stack={ROW} twin=1", image.root)
    try:
        subject = Subject(kind="image", image_digest=engine.config_digest(engine.inspect(twin)))
        push(folder(H100, subject=subject), repository, Reporter())
    finally:
        sh("docker", "rmi", twin)
    layer = Registry(repository).manifest(ROW).blobs[1]["digest"].partition(":")[2]
    assert sum(method == "PUT" and layer in path for method, path in front.requests) == 1


@pytest.mark.slow
def test_certificates_pushed_at_once_all_arrive(folder, repository):
    push(folder(), repository, Reporter(), required="compiled")
    folders = [folder(H100, seconds=number) for number in range(3)]
    process.together([lambda path=path: push(path, repository, Reporter()) for path in folders])
    assert push(folders[0], repository, Reporter()).certificates == 4


def test_the_config_digest_is_found_where_it_is_not_the_id(image, monkeypatch):
    monkeypatch.setattr(engine, "_ids_are_config_digests", lambda: False)
    labelled = engine.labelled  # a real image of this row would take minutes to save
    monkeypatch.setattr(
        engine, "labelled", lambda *label: (one for one in labelled(*label) if one.size < 1e8)
    )
    assert engine.find(image.digest, ROW).id == image.found.id
    assert engine.find(f"sha256:{'1' * 64}", ROW) is None


@pytest.mark.slow
def test_with_a_key_pull_insists_on_signatures(folder, repository, tmp_path, monkeypatch):
    support.need("cosign")
    watcher = Front("127.0.0.1:1")
    monkeypatch.setattr(watcher._http, "verify_request", lambda *request: watcher.requests.append(request))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{watcher.host}")
    monkeypatch.setenv("COSIGN_PASSWORD", "tests")
    for name in ("ours", "theirs"):
        sh("cosign", "generate-key-pair", "--output-key-prefix", tmp_path / name)

    def signed_pull(level, key="ours.pub"):
        return pull(repository, criteria(level), Reporter(), key=str(tmp_path / key))

    push(folder(), repository, Reporter(), required="compiled")
    with pytest.raises(Refused, match="it has no signature of this key"):
        signed_pull("compiled")
    push(folder(), repository, Reporter(), required="compiled", key=str(tmp_path / "ours.key"))
    with pytest.raises(Refused, match="it has no signature of this key"):
        signed_pull("compiled", "theirs.pub")
    push(folder(H100), repository, Reporter())  # by someone who can write to the registry, and has no key
    with pytest.raises(Refused, match="certificate of the level certified has no signature"):
        signed_pull("certified")
    registry = Registry(repository)  # they also point their certificate's tag at the signed certificate
    tags = {
        json.loads(registry.blob(blob))["level"]: tag
        for blob, tag in attached(registry, registry.resolve(ROW), CERTIFICATE).items()
    }
    registry.put(registry.manifest(tags["compiled"]), tags["certified"])
    with pytest.raises(Refused, match="certificate of the level certified has no signature"):
        signed_pull("certified")
    assert signed_pull("compiled").certificate.level == "compiled"
    with pytest.raises(BadInput, match="cannot use the key"):
        signed_pull("compiled", "ours.key")
    monkeypatch.setenv("COSIGN_PASSWORD", "wrong")
    with pytest.raises(BadInput, match="cannot use the key"):
        push(folder(), repository, Reporter(), required="compiled", key=str(tmp_path / "ours.key"))
    watcher.close()
    assert watcher.requests == []  # cosign asked no public service
