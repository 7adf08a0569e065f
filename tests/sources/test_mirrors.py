"""Mirrors that stall, hide files or answer oddly, and a CA that only the OS knows."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from envbuilder.inside.stall import wait_for_stall
from envbuilder.lock.file import read_lock
from envbuilder.lock.pins import format_pins
from envbuilder.sources import site_settings
from envbuilder.sources.mirrors import find_sources
from tests.support.server import certificates
from tests.support.tiny import ROW, stocked_server

DOWNLOADS = ["cuda-version-12.4-0.tar.bz2", "torch-2.4.1-py3-none-any.whl", "deepspeed-0.15.4.tar.gz"]
IMPATIENT = {"ENVBUILDER_STALL_SECONDS": "2"}


@pytest.mark.slow
def test_a_stalled_download_is_tried_again(tiny, tiny_lock):
    faults = [tiny.server.fail(name, "hang", times=1) for name in DOWNLOADS]
    tiny.run("make", "--lock", tiny_lock, "--out", "out", env=IMPATIENT)
    assert all(fault.hit.is_set() for fault in faults)


@pytest.mark.slow
@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_lasting_stall_is_exit_3(tiny, tiny_lock, name):
    fault = tiny.server.fail(name, "hang", times=100)
    done = tiny.run("make", "--lock", tiny_lock, "--out", "out", env=IMPATIENT, code=3)
    assert "ENVBUILDER_STALL_SECONDS" in done.stderr
    assert 3 <= 100 - fault.times <= 8


def test_waiting_for_another_makes_download_is_no_stall(tiny):
    code = "import fcntl, socket, sys; line = socket.create_connection(('127.0.0.1', int(sys.argv[1]))); "
    code += "print(flush=True); fcntl.flock(open('lock'), fcntl.LOCK_EX); line.recv(1)"
    with (tiny.root / "lock").open("w") as held, ThreadPoolExecutor() as pool:
        fcntl.flock(held, fcntl.LOCK_EX)
        command = [sys.executable, "-c", code, tiny.server.url.rpartition(":")[2]]
        with subprocess.Popen(command, cwd=tiny.root, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            stalled = pool.submit(wait_for_stall, child.pid, 0.3)
            waiting = wait([stalled], 1).not_done
            held.close()
            found = stalled.result(30)
            child.kill()
    assert (bool(waiting), found) == (True, True)


def test_a_pinned_file_that_left_the_index_is_still_used(tiny, tiny_lock):
    pinned = read_lock(tiny_lock)
    (tiny.matrices / "pins").mkdir()
    (tiny.matrices / f"pins/{ROW}.txt").write_text(format_pins(pinned))
    del tiny.server.records[DOWNLOADS[0]]
    assert tiny.json("lock", "--torch", "2.4", "--out", "out")["lock_digest"] == pinned.digest
    (tiny.root / "environment.yml").write_text("dependencies: [ffmpeg]\n")
    tiny.run("lock", "--torch", "2.4", "-r", "environment.yml", "--out", "more")
    assert DOWNLOADS[0] in {
        package.filename for package in read_lock(tiny.root / "more/conda-lock.yml").conda
    }


@pytest.mark.parametrize("status", [400, 403])
def test_a_mirror_that_refuses_the_sharded_index(tiny, status):
    fault = tiny.server.fail("shards", status)
    tiny.run("lock", "--torch", "2.4", "--out", "out")
    assert fault.hit.is_set()


def test_a_ca_that_only_the_os_knows(tiny, monkeypatch):
    secure = stocked_server(certificates(tiny.root))
    tiny.use(secure.url)
    hint = tiny.run("lock", "--torch", "2.4", code=3).stderr
    assert "set SSL_CERT_FILE" in hint
    for name in [name for name in os.environ if "CERT" in name or "CA_BUNDLE" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(tiny.cache))
    monkeypatch.setattr(site_settings, "OS_BUNDLES", ["/absent", str(tiny.root / "ca.pem")])
    bundle = find_sources().environment["SSL_CERT_FILE"]  # which is all that the tools are told
    tiny.run("lock", "--torch", "2.4", env={"SSL_CERT_FILE": bundle})
    secure.close()
