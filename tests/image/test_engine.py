"""Each way in which the engine can be missing has its own message."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from envbuilder.certify import containers
from envbuilder.image import apptainer, build, engine
from envbuilder.support.errors import BadInput, Unavailable
from tests.image.support import need, need_engine, program_on_path


@pytest.fixture(autouse=True)
def _ask_afresh():
    engine.info.cache_clear()
    yield
    engine.info.cache_clear()


def test_no_docker(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="Docker is not installed"):
        engine.info()
    with pytest.raises(Unavailable, match="Apptainer is not installed"):
        apptainer.check_destination(tmp_path / "x.sif")


def test_no_engine(tmp_path, monkeypatch):
    need("docker")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with pytest.raises(Unavailable, match="No Docker engine answers"):
        containers.container("docker://example.com/image")


def test_no_permission_on_the_socket(tmp_path, monkeypatch):
    need("docker", "setpriv")
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as closed:
        closed.bind(f"{folder}/docker.sock")
        closed.listen()
        os.chmod(f"{folder}/docker.sock", 0)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
        if os.getuid() == 0:  # whom no mode keeps out
            script = f'exec setpriv --reuid=65534 {shutil.which("docker")} "$@"'
            program_on_path(tmp_path, monkeypatch, "docker", script)
        with pytest.raises(Unavailable, match="no permission on Docker's socket") as raised:
            engine.info()
    assert "`docker` group" in raised.value.hint


def test_no_buildx(tmp_path, monkeypatch):
    need_engine()
    if int(engine.docker("", "version", "--format", "{{.Client.Version}}").split(".")[0]) < 23:
        pytest.skip("this client has BuildKit built in")
    program_on_path(
        tmp_path / "cli-plugins", monkeypatch, "docker-buildx", "exit 1"
    )  # hides the installed one
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with pytest.raises(Unavailable, match="buildx plugin is missing"):
        build.check_builder()


def test_a_file_that_is_no_sif_is_neither_checked_nor_overwritten(tmp_path):
    need("apptainer")
    notes = Path(tmp_path, "notes.sif")
    notes.write_text("mine")
    with pytest.raises(BadInput, match="not an Apptainer image"):
        containers.container(str(notes))
    with pytest.raises(BadInput, match="did not write it"):
        apptainer.check_destination(notes)


@pytest.mark.parametrize(
    ("name", "held", "digest"),
    [
        ("debian:12-slim", ["example.com/mirror/debian@sha256:1", "debian@sha256:2"], "sha256:2"),
        ("127.0.0.1:5000/os:1", ["127.0.0.1:5000/os@sha256:3"], "sha256:3"),
        ("nvidia/cuda:12.4.1@sha256:4", ["nvidia/cuda@sha256:5"], "sha256:4"),
        ("imported", [], ""),
    ],
)
def test_only_a_digest_that_a_registry_gave_is_recorded(name, held, digest):
    image = engine.Image("sha256:0", (), {}, (), tuple(held), 0)
    assert build._origin(name, image)["org.opencontainers.image.base.digest"] == digest
