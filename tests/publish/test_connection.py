import base64
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.publish import connection
from envbuilder.publish.reference import Repository, parse_repository
from envbuilder.publish.registry import Registry
from envbuilder.publish.upload import gzipped
from envbuilder.support.errors import BadInput, Unavailable
from tests.image import support
from tests.image.support import PASSWORD
from tests.publish.support import log_in


def password(text):
    return {"auth": base64.b64encode(f"ada:{text}".encode()).decode()}


def write_and_read(repository):
    with connection.connect(repository) as opened:
        registry = Registry(opened)
        assert registry.tags() == []
        assert registry.blob(registry.put_bytes("text/plain", b"words").digest) == b"words"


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
        with pytest.raises(Unavailable, match="certificate verify failed") as raised:
            write_and_read(repository)
        assert f"certs.d/{host}/ca.crt" in raised.value.hint
        monkeypatch.setattr(connection, "CERTIFICATES", tmp_path)
        (tmp_path / host).mkdir()
        (tmp_path / host / "ca.crt").write_bytes(tls[0].read_bytes())
        with pytest.raises(Unavailable, match="needs a log-in") as raised:
            write_and_read(repository)
        assert f"docker login {host}" in raised.value.hint
        log_in(tmp_path / "docker", host, password("wrong-horse"))
        with pytest.raises(Unavailable, match="refused Docker's log-in"):
            write_and_read(repository)
        answer = json.dumps({"Username": "ada", "Secret": PASSWORD})
        support.program_on_path(tmp_path / "bin", monkeypatch, "docker-credential-tests", f"echo '{answer}'")
        (tmp_path / "docker/config.json").write_text('{"credsStore": "tests"}')
        write_and_read(repository)


@pytest.mark.parametrize("entry", [password(PASSWORD), {"identitytoken": PASSWORD}])
def test_a_registry_with_tokens(front, repository, tmp_path, entry):
    front.tokens = True
    log_in(tmp_path / "docker", front.host, password("wrong-horse"))
    with pytest.raises(Unavailable, match="refused Docker's log-in"):
        write_and_read(repository)
    log_in(tmp_path / "docker", front.host, entry)
    write_and_read(repository)


def test_no_registry():
    with pytest.raises(Unavailable, match=r"The connection to 127.* failed: .*Connection refused"):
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
@given(st.lists(st.binary(min_size=1), min_size=1, max_size=40))
def test_a_layer_packed_in_pieces_is_one_gzip_file(pieces):
    packed = b"".join(gzipped(iter(pieces)))
    assert gzip.decompress(packed) == b"".join(pieces)
    assert packed == b"".join(gzipped(iter(pieces)))
