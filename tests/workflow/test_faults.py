"""Nothing is lost, and nothing is left half made."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from envbuilder.lock.file import read_lock
from tests.support.tiny import SITE

DOWNLOADS = ["cuda-version-12.4-0.tar.bz2", "torch-2.4.1-py3-none-any.whl", "deepspeed-0.15.4.tar.gz"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_passing_faults_are_ridden_out(tiny, tiny_lock):
    faults = [tiny.server.fail(name, kind, times=1) for name in DOWNLOADS for kind in (503, "cut")]
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    assert all(fault.hit.is_set() for fault in faults)


@pytest.mark.parametrize(("name", "kind"), [(DOWNLOADS[0], "cut"), (DOWNLOADS[1], 404), (DOWNLOADS[2], 503)])
def test_a_lasting_fault_is_exit_3_and_a_rerun_finishes(tiny, tiny_lock, name, kind):
    tiny.server.fail(name, kind)
    done = tiny.run("make", "--lock", tiny_lock, "--out", "out", code=3)
    assert name.split("-")[0] in done.stderr.partition("error:")[2]
    assert not os.path.lexists(tiny.root / "out/env")
    tiny.server.faults.clear()
    tiny.run("make", "--out", "out")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_remake_leaves_no_child_and_the_old_environment(tiny, tiny_lock, stop):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    certificate = (tiny.root / "out/certificate.json").read_text()
    (tiny.root / "build-should").write_text("hang")
    remake = ["make", "--out", "out", "--torch", "2.8", "--update"]
    child, pid_file = tiny.start(*remake), tiny.root / "build-child"
    eventually(lambda: pid_file.exists() and pid_file.read_text())
    child.send_signal(stop)
    _, stderr = child.communicate(timeout=60)
    if stop != signal.SIGKILL:
        assert child.returncode == 130
        assert stderr.endswith("Run the same command again to finish.\n")
    eventually(lambda: not alive(pid_file.read_text()))
    tiny.run("run", "out", "python", "-c", "import torch; assert torch.__version__ == '2.4.1'")
    assert read_lock(tiny.root / "out/conda-lock.yml") == read_lock(tiny_lock)
    assert (tiny.root / "out/certificate.json").read_text() == certificate
    if stop == signal.SIGKILL:
        (tiny.root / "build-should").unlink()
        assert tiny.json(*remake)["stack"]["torch"] == "2.8.0"
        assert len({path.resolve() for path in tiny.root.glob("out/.envbuilder/env-*")}) == 1


@pytest.mark.parametrize("name", DOWNLOADS[:2])
def test_kill_9_in_a_download(tiny, tiny_lock, name):
    fault = tiny.server.fail(name, "hang", times=1)
    child = tiny.start("make", "--lock", tiny_lock, "--out", "out")
    assert fault.hit.wait(60)
    child.kill()
    child.communicate()
    assert tiny.json("make", "--out", "out")["level"] == "compiled"


def test_a_failed_build_shows_the_cause_and_its_log(tiny, tiny_lock):
    (tiny.root / "build-should").write_text("fail")
    done = tiny.run("make", "--lock", tiny_lock, "--out", "out", code=1)
    assert "cusparse.h" in done.stderr
    assert len(done.stderr.splitlines()) < 30
    assert Path(done.stderr.rpartition("log: ")[2].strip()).read_text().count("noise") > 3000


def test_a_remake_that_fails_its_checks_is_not_put_in_service(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    (tiny.root / "mine.py").write_text("raise SystemExit('no')")
    done = tiny.run("make", "--out", "out", "--with", "peft", "--update", "--check", "mine.py", code=1)
    assert "previous environment" in done.stderr
    assert "Nothing has changed" in tiny.run("make", "--out", "out").stdout


def test_a_wrong_hash_is_refused_with_a_cold_cache_and_a_warm_one(tiny, tiny_lock):
    hashes = {package.filename: package.sha256 for package in read_lock(tiny_lock).packages}
    for number, name in enumerate(DOWNLOADS):
        (tiny.root / f"{number}.yml").write_text(tiny_lock.read_text().replace(hashes[name], "ab" * 32))
    for _cache in ("cold", "warm"):
        for number in range(len(DOWNLOADS)):
            assert "hash" in tiny.run("make", "--lock", f"{number}.yml", "--out", "bad", code=1).stderr
            assert not os.path.lexists(tiny.root / "bad/env")
        tiny.run("make", "--lock", tiny_lock, "--out", "good", "--build-only")


def test_makes_at_once_share_a_cache_and_a_folder(tiny, tiny_lock):
    children = [tiny.start("make", "--lock", tiny_lock, "--out", name) for name in ("a", "b", "b")]
    outputs = [child.communicate(timeout=120)[1] for child in children]
    assert [child.returncode for child in children] == [0, 0, 0], outputs
    assert "".join(outputs).count("0.15.4: compiled") == 1


def test_an_edit_in_one_environment_never_reaches_the_next(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "first")
    names = [
        f"{SITE}/torch/__init__.py",
        f"{SITE}/deepspeed/__init__.py",
        "targets/x86_64-linux/include/cuda.h",
    ]
    originals = [(tiny.root / "first/env" / name).read_text() for name in names]
    for path in (tiny.root / "first/env" / name for name in names):
        before = path.stat()
        path.write_text(path.read_text().swapcase())  # in place, at the same size and time
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    next(tiny.cache.glob("built-wheels/*/*.whl")).write_bytes(b"damaged")
    tiny.run("make", "--lock", tiny_lock, "--out", "second")
    assert [(tiny.root / "second/env" / name).read_text() for name in names] == originals


@pytest.fixture
def small_disk(tiny):
    disk = tiny.root / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)


def test_a_full_disk_before_and_during_a_make(tiny, tiny_lock, small_disk):
    command, cache = ["make", "--lock", tiny_lock, "--out", "out"], {"ENVBUILDER_CACHE_DIR": small_disk}
    fill(small_disk)
    assert "Too little disk" in tiny.run(*command, env=cache, code=3).stderr
    assert not tiny.server.requests
    (small_disk / "filler").unlink()
    fault = tiny.server.fail("/simple/torch", 503, times=1)  # the retry leaves time to fill the disk
    child = tiny.start(*command, env=cache)
    assert fault.hit.wait(60)
    fill(small_disk)
    _, stderr = child.communicate(timeout=60)
    assert child.returncode == 3, stderr
    assert "Free some space" in stderr
    (small_disk / "filler").unlink()
    tiny.run(*command, env=cache)
