"""Real wheels of torch and torchvision, from a loopback index that is laid out as PyTorch's, on two hosts."""

import contextlib
import functools
import os
import shutil
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.inside.manifest import sha256_of
from envbuilder.lock.file import read_lock
from envbuilder.lock.pylock import address
from envbuilder.sources.download import download
from envbuilder.sources.mirrors import find_sources
from envbuilder.sources.uv_tool import Resolver
from tests.real.test_stack import ENVBUILDER, output

BUILD = "cu121"  # PyPI's wheels of these releases are that build, under a plain version
RELEASES = {"torch": "2.4.1", "torchvision": "0.19.1"}


@contextlib.contextmanager
def served(folder):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def renamed(name, version, folder, log):
    """PyPI's wheel under the index's name for it, with its metadata in a file beside it."""
    sources = find_sources()
    (entry,) = Resolver("3.11", "2.28", sources, log).look_up([f"{name}=={version}"])
    url = next(url for url in map(address, entry["wheels"]) if "cp311" in url and "x86_64" in url)
    source = download(url, f"{name}.whl", None, sources)
    old, new = f"{name}-{version}", f"{name}-{version}+{BUILD}"
    path = folder / f"{new}-cp311-cp311-linux_x86_64.whl"
    with zipfile.ZipFile(source) as plain, zipfile.ZipFile(path, "w") as local:
        for member in plain.infolist():
            data = plain.read(member)
            if member.filename == f"{old}.dist-info/METADATA":
                data = data.replace(
                    f"\nVersion: {version}".encode(), f"\nVersion: {version}+{BUILD}".encode()
                )
                path.with_suffix(".whl.metadata").write_bytes(data)
            elif member.filename == f"{old}.dist-info/RECORD":
                rows = data.decode().replace(old, new).splitlines()
                rows = [row.partition(",")[0] + ",," if "/METADATA," in row else row for row in rows]
                data = "\n".join(rows).encode()
            copy = zipfile.ZipInfo(member.filename.replace(old, new))
            copy.external_attr = member.external_attr
            local.writestr(copy, data)
    shutil.rmtree(source.parent)
    return path


@pytest.mark.sweep
def test_a_real_torch_from_the_index_is_compiled(tmp_path):
    (files := tmp_path / "files").mkdir()
    with served(files) as second_host, served(tmp_path / "pages") as index:
        for name, version in RELEASES.items():
            wheel = renamed(name, version, files, tmp_path / "log")
            (page := tmp_path / "pages/whl" / BUILD / name).mkdir(parents=True)
            link = f"{second_host}/{quote(wheel.name)}#sha256={sha256_of(wheel)}"
            (page / "index.html").write_text(f'<a href="{link}" data-core-metadata="true">{wheel.name}</a>')
        flags = ["--torch", f"2.4.1+{BUILD}", "--cuda", "12.4", "--torch-source", "pytorch", "--gpu", "8.0"]
        command = [*ENVBUILDER, "make", *flags, "--with", "torchvision", "--out", tmp_path / "out"]
        output(command, env={**os.environ, "ENVBUILDER_PYTORCH_INDEX": f"{index}/whl"})
    assert read_certificate(tmp_path / "out/certificate.json").level == "compiled"
    lock = read_lock(tmp_path / "out/conda-lock.yml")
    from_index = {package.name: package.version for package in lock.python if package.source == "pytorch"}
    assert from_index == {name: f"{version}+{BUILD}" for name, version in RELEASES.items()}
    shutil.rmtree(tmp_path)
