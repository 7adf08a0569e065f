"""Several users, and machines that are set up in awkward ways. Each message names the path, the cause and a way on."""

import os
import shutil
import subprocess

import pytest

from envbuilder.inside import manifest
from envbuilder.support import cache
from tests.install.test_isolation import BINARIES, changed, make, modes  # noqa: F401

ADA, BEN, TEAM = 4711, 4712, 4700
as_root = pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="needs root and setpriv")


def run_as(tiny, uid, *arguments, code=0, limits=()):
    """The user can read everything, as the tests' Python may be in root's home. Writing is as for anyone."""
    home = tiny.root / f"home-{uid}"
    home.mkdir(exist_ok=True)
    os.chown(home, uid, uid)
    user = [f"--reuid={uid}", f"--regid={uid}", f"--groups={TEAM}"]
    user += [
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
        "--securebits=+no_setuid_fixup",
    ]
    command = ["setpriv", *user, "prlimit", *limits, "--", tiny.launcher, *arguments]
    env = {**tiny.env, "HOME": str(home), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=home, env=env, umask=0o022, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
    return done.stderr


@as_root
def test_a_group_shares_a_cache_and_no_file(tiny, make):  # noqa: F811
    shutil.rmtree(tiny.cache)
    tiny.cache.mkdir()
    os.chown(tiny.cache, ADA, TEAM)
    command = ["make", "--lock", tiny.root / "locked/conda-lock.yml", "--build-only", "--out"]
    refusal = run_as(tiny, BEN, *command, "a", code=3)
    assert f"{tiny.cache} is drwxr-xr-x and belongs to" in refusal
    assert "chmod g+s" in refusal
    tiny.cache.chmod(0o2775)
    run_as(tiny, ADA, *command, "a")
    tiny.server.close()
    ada, ben, again = (
        tiny.root / name / "env" for name in (f"home-{ADA}/a", f"home-{BEN}/a", f"home-{BEN}/b")
    )
    before = modes(ada)
    assert not [
        name for name, status in manifest.walk(ada, everything=True) if status.st_mode & 0o022 == 0o020
    ]
    subprocess.run(["chmod", "-R", "go-rwx", f"{ada}/"], check=True)
    (ada / BINARIES[0]).write_bytes(b"patched")
    for name in "ab":
        run_as(tiny, BEN, *command, name)
    assert (changed(ben), modes(ben)) == ([], before)
    assert all((ben / name).stat().st_uid == BEN and (ben / name).samefile(again / name) for name in BINARIES)
    in_cache = [path for path in tiny.cache.rglob("*") if "binaries" not in path.parts]
    assert [path for path in in_cache if path.lstat().st_mode & 0o060 != 0o060] == []


@as_root
def test_another_users_folder_can_be_checked_and_not_made(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    certificate = (tiny.root / "out/certificate.json").read_bytes()
    tiny.env["ENVBUILDER_CACHE_DIR"] = f"{tiny.root}/home-{BEN}/cache"
    assert "Choose a folder that you can write to" in run_as(
        tiny, BEN, "make", "--out", tiny.root / "out", code=3
    )
    assert "--out DIR saves the new one" in run_as(tiny, BEN, "certify", tiny.root / "out")
    assert (tiny.root / "out/certificate.json").read_bytes() == certificate


@as_root
def test_a_low_limit_on_processes(tiny, tiny_lock):
    assert "`ulimit -u`" in run_as(tiny, ADA, "make", "--lock", tiny_lock, code=3, limits=["--nproc=20"])


def test_a_cache_in_a_place_like_tmp_is_not_opened_to_strangers(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(tmp_path))
    with cache.in_use():
        built = cache.part("built")
    assert built.parent == tmp_path / f"envbuilder-{os.getuid()}"
    assert not (built.stat().st_mode | built.parent.stat().st_mode) & 0o002


def test_a_space_in_tmpdir(tiny, tiny_lock):
    (tiny.root / "my tmp").mkdir()
    done = tiny.run("make", "--lock", tiny_lock, env={"TMPDIR": tiny.root / "my tmp"}, code=2)
    assert f"{tiny.root}/my tmp" in done.stderr
    assert "Set TMPDIR" in done.stderr
    tiny.run("lock", "--torch", "2.4", env={"TMPDIR": tiny.root / "my tmp"})


def test_a_noexec_folder(tiny, tiny_lock):
    (disk := tiny.root / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "noexec", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting needs root")
    try:
        done = tiny.run("make", "--lock", tiny_lock, "--out", "disk/out", code=3)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert f"{disk} is on a file system that is mounted noexec" in done.stderr
    assert not tiny.server.requests


NO_FLOCK = """
import errno, fcntl, os
def flock(file, how, real=fcntl.flock):
    if os.readlink(f"/proc/self/fd/{{getattr(file, 'fileno', lambda: file)()}}").startswith({folder!r}):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    real(file, how)
fcntl.flock = flock
"""


@pytest.mark.parametrize(("place", "way_on"), [("cache", "ENVBUILDER_CACHE_DIR"), ("out", "another --out")])
def test_a_file_system_with_no_locks(tiny, tiny_lock, place, way_on):
    (tiny.home / "sitecustomize.py").write_text(NO_FLOCK.format(folder=str(tiny.root / place)))
    done = tiny.run("make", "--lock", tiny_lock, "--out", "out", env={"PYTHONPATH": tiny.home}, code=3)
    assert f"The file system of {tiny.root / place}" in done.stderr
    assert "has no file locks" in done.stderr
    assert way_on in done.stderr
