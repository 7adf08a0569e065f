"""A site's mirror, proxy, CA bundle and log-in are honoured. Nothing else is, and no credential is kept."""

import pytest

from envbuilder.lock.file import read_lock
from envbuilder.sources.mirrors import find_sources
from envbuilder.support.errors import BadInput
from tests.support.server import certificates
from tests.support.tiny import stocked_server

NO_MIRRORS = {"ENVBUILDER_PYPI_INDEX": None, "ENVBUILDER_CONDA_MIRROR": None}
MAKE = ["make", "--torch", "2.4", "--cuda", "12.4", "--out", "out"]
EITHER_SOURCE = {"ENVBUILDER_TORCH_SOURCE": None}


def write_site_settings(tiny, url, pip="", conda=""):
    (tiny.home / ".config/pip").mkdir(parents=True)
    (tiny.home / ".config/pip/pip.conf").write_text(f"\ufeff[global]\r\nindex-url = {url}/simple/\r\n{pip}")
    (tiny.home / ".condarc").write_text(f"\ufeffchannel_alias: {url}\r\n{conda}")


def test_site_mirrors_count_and_other_settings_do_not(tiny, tiny_lock):
    write_site_settings(tiny, tiny.server.url, "constraint = old.txt\n", "pinned_packages: [packaging=1]\n")
    (tiny.root / "old.txt").write_text("fsspec==1.0\n")
    (tiny.home / ".config/uv").mkdir()
    for folder in (tiny.root, tiny.home / ".config/uv"):
        (folder / "uv.toml").write_text('resolution = "lowest"\n')
    ambient = dict.fromkeys(("UV_CONSTRAINT", "UV_OVERRIDE", "PIP_CONSTRAINT"), tiny.root / "old.txt")
    ambient |= {
        "UV_EXCLUDE_NEWER": "2001-01-01",
        "UV_INDEX": f"{tiny.server.url}/whl/cu124",
        "CONDA_SUBDIR": "osx-64",
    }
    assert tiny.json(*MAKE, env=NO_MIRRORS | ambient)["lock_digest"] == read_lock(tiny_lock).digest


def test_a_proxy_from_pips_settings_carries_everything(tiny):
    write_site_settings(tiny, "http://mirror.invalid", f"proxy = {tiny.server.url}\n")
    tiny.run(*MAKE, env=NO_MIRRORS)
    assert all(request.startswith("http://mirror.invalid/") for request in tiny.server.requests)


def test_a_sites_ca_bundle(tiny):
    secure = stocked_server(certificates(tiny.root))
    tiny.use(secure.url)
    tiny.run(*MAKE, env={"REQUESTS_CA_BUNDLE": tiny.root / "ca.pem", **EITHER_SOURCE})
    assert any("deepspeed-0.15.4.tar.gz" in request for request in secure.requests)
    secure.close()


@pytest.mark.parametrize("how", ["netrc", "password", "token"])
def test_a_log_in_works_and_is_kept_nowhere(tiny, how):
    secret, server = "s3cr3t-of-the-site", tiny.server
    if how == "token":
        server.token = secret
        tiny.use(f"{server.url}/t/{secret}")
    else:
        server.login = f"user:{secret}"
        if how == "netrc":
            (tiny.home / ".netrc").write_text(f"machine 127.0.0.1 login user password {secret}\n")
        else:
            tiny.use(server.url.replace("://", f"://user:{secret}@"))
    server.fail("/hjson-", 404, times=1000)
    failed = tiny.run(*MAKE, env=EITHER_SOURCE, code=3)
    server.faults.clear()
    done = tiny.run(*MAKE, env=EITHER_SOURCE)
    assert secret not in failed.stderr + done.stdout + done.stderr
    written = [path for path in (tiny.root / "out").rglob("*") if path.is_file()]
    assert [path for path in written if secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "condarc",
    [
        "custom_channels: {conda-forge: 'https://example.com/c'}",
        "mirrored_channels: {conda-forge: ['https://example.com/c/conda-forge/']}",
        "channels: [defaults, 'https://example.com/c/conda-forge']",
    ],
)
def test_each_way_to_name_a_conda_mirror(monkeypatch, tmp_path, condarc):
    (tmp_path / "condarc").write_text(condarc)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    monkeypatch.delenv("ENVBUILDER_CONDA_MIRROR", raising=False)
    assert find_sources().conda == "https://example.com/c/conda-forge"


def test_a_bad_address_is_refused_without_quoting_it(monkeypatch):
    monkeypatch.setenv("ENVBUILDER_PYPI_INDEX", "user:hunter2@example.com/simple")
    with pytest.raises(BadInput, match="ENVBUILDER_PYPI_INDEX") as caught:
        find_sources()
    assert "hunter2" not in caught.value.message
