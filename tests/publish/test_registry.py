import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.image.oci import gzipped
from envbuilder.publish import oras, registry
from envbuilder.publish.reference import Repository, parse_repository
from envbuilder.publish.registry import Denied, Registry
from envbuilder.support.errors import BadInput, Unavailable
from tests.image import support
from tests.image.support import PASSWORD
from tests.publish.support import add_image, log_in, password

HOME = str(Path.home())


def write_and_read(repository):
    manifest = add_image(Registry(repository, writing=True), "one")
    assert Registry(repository).manifest("one") == manifest


def test_a_registry_with_a_password_and_a_ca_of_its_own(tmp_path, monkeypatch):
    tls = tmp_path / "ca.crt", tmp_path / "key.pem"
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-keyout",
        tls[1],
        "-out",
        tls[0],
    ]
    support.sh(
        "openssl", "req", "-x509", *key, "-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"
    )
    with support.registry(tmp_path / "registry", password=True, tls=tls) as host:
        repository = parse_repository(f"{host}/team/training")
        with pytest.raises(Unavailable, match="unknown authority") as raised:
            write_and_read(repository)
        assert f"certs.d/{host}/ca.crt" in raised.value.hint
        monkeypatch.setattr(registry, "CERTIFICATES", tmp_path)
        (tmp_path / host).mkdir()
        (tmp_path / host / "ca.crt").write_bytes(tls[0].read_bytes())
        with pytest.raises(Denied) as raised:
            write_and_read(repository)
        assert f"docker login {host}" in raised.value.hint
        log_in(tmp_path / "docker", host, password("wrong-horse"))
        with pytest.raises(Denied):
            write_and_read(repository)
        answer = json.dumps({"Username": "ada", "Secret": PASSWORD})
        support.program_on_path(tmp_path / "bin", monkeypatch, "docker-credential-tests", f"echo '{answer}'")
        (tmp_path / "docker/config.json").write_text('{"credsStore": "tests"}')
        write_and_read(repository)


@pytest.mark.parametrize("entry", [password(PASSWORD), {"identitytoken": PASSWORD}])
def test_a_registry_with_tokens(front, repository, tmp_path, entry):
    front.tokens = True
    log_in(tmp_path / "docker", front.host, password("wrong-horse"))
    with pytest.raises(Denied):
        write_and_read(repository)
    log_in(tmp_path / "docker", front.host, entry)
    write_and_read(repository)


def test_a_location_that_leaves_out_443_keeps_the_log_in(front, repository, tmp_path, monkeypatch):
    front.tokens, front.location = True, "http://registry.invalid"
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{front.host}")
    monkeypatch.setattr(registry, "_may_be_plain", lambda host: True)
    log_in(tmp_path / "docker", "registry.invalid:443", password(PASSWORD))
    write_and_read(Repository("registry.invalid:443", repository.path))


@pytest.mark.slow
def test_an_upload_outlasts_a_pause_and_is_sent_again_after_a_stall(front, repository, monkeypatch):
    monkeypatch.setenv("ENVBUILDER_STALL_SECONDS", "2")
    monkeypatch.setattr(registry, "_PATIENCE", 2)
    front.pauses = [2.5, 600]  # one for each of the two blobs
    write_and_read(repository)
    assert sum(method == "PUT" and "/uploads/" in path for method, path in front.requests) == 3


@pytest.mark.slow
def test_with_too_old_an_oras_the_pinned_one_is_fetched(tmp_path, monkeypatch):
    support.program_on_path(tmp_path / "bin", monkeypatch, "oras", "echo 'Version: 1.1.0'")
    monkeypatch.setenv("HOME", HOME)  # where this machine's conda mirror is named
    found = oras.program.__wrapped__()
    assert found.is_relative_to(tmp_path / "cache")
    assert "Version:" in support.sh(found, "version")


def test_no_registry():
    with pytest.raises(Unavailable, match="connection refused"):
        write_and_read(parse_repository(f"127.0.0.1:{support.free_port()}/training"))


def test_what_a_repository_may_look_like():
    assert parse_repository(" docker://Example.com:5000/a/b-c/ ") == Repository("example.com:5000", "a/b-c")
    assert parse_repository(f"localhost/a:v1@sha256:{'0' * 64}").pin == f"sha256:{'0' * 64}"


@pytest.mark.parametrize(
    "text",
    ["", "training", "team/training", "example.com/Team", "example.com/../x", "example.com:99999/x", "a..b/x",
     "https://example.com/x", "ada:hunter22@example.com/x", "ada:hun/ter22@example.com/x", "example.com/" + "a" * 600],
)  # fmt: skip
def test_what_it_may_not(text):
    with pytest.raises(BadInput) as raised:
        parse_repository(text)
    assert "ter22" not in raised.value.message


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.binary(min_size=1, max_size=200), st.integers(1, 50))
def test_a_layer_packed_in_pieces_is_one_gzip_file(layer, piece):
    packed = b"".join(gzipped(io.BytesIO(layer), piece))
    assert gzip.decompress(packed) == layer
    assert packed == b"".join(gzipped(io.BytesIO(layer), piece))
