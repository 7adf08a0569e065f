"""--out never costs anyone a file, and an unfit one is refused before any download."""

import json
import shutil

import pytest
from filelock import FileLock

from envbuilder.install import preflight
from envbuilder.support.errors import Unavailable


@pytest.mark.parametrize(
    "name", ["activate", "Dockerfile", "certificate.json", "conda-lock.yml", "env/x", "logs"]
)
def test_someone_elses_file_is_never_replaced(tiny, name):
    path = tiny.root / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert name.partition("/")[0] in tiny.run("make", "--torch", "2.4", "--out", "out", code=2).stderr
    assert path.read_text() == "mine"
    assert not tiny.server.requests


def test_other_files_stay_and_an_edited_one_of_ours_is_kept(tiny, tiny_lock):
    mine = [tiny.root / "out" / name for name in ("train.py", "logs/install-wheels.log")]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    activate = tiny.root / "out/activate"
    activate.write_bytes(activate.read_bytes().replace(b"\n", b"\r\n"))
    tiny.run("make", "--out", "out")
    assert b"\r" not in activate.read_bytes()
    activate.write_text(activate.read_text() + "export MINE=1\n")
    assert "was edited" in tiny.run("make", "--out", "out", code=2).stderr
    assert activate.read_text().endswith("export MINE=1\n")


@pytest.mark.parametrize(("out", "said"), [("x" * 230, "too long"), ("my envs", "' '"), ("a$(b)", "'$'")])
def test_an_unfit_path(tiny, out, said):
    assert said in tiny.run("make", "--torch", "2.4", "--out", out, code=2).stderr
    assert not tiny.server.requests
    assert not (tiny.root / out).exists()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("platform.libc_ver", lambda: ("glibc", "2.17"), "has glibc 2.17"),
        ("platform.libc_ver", lambda: ("", ""), "another C library"),
        ("platform.machine", lambda: "arm64", "on arm64"),
        ("sys.platform", "darwin", "need Linux"),
        ("envbuilder.host.cpu_flags", lambda: frozenset({"avx"}), "lacks avx2"),
    ],
)
def test_an_unfit_machine(monkeypatch, name, value, said):
    monkeypatch.setattr(name, value)
    with pytest.raises(Unavailable, match=said) as caught:
        preflight.check_machine("2.28")
    assert "envbuilder lock" in caught.value.hint


def test_an_old_glibc_stops_make_and_not_lock(tiny):
    stacks = tiny.matrices / "stacks.toml"
    stacks.write_text(stacks.read_text().replace('glibc = "2.28"', 'glibc = "2.40"'))
    (tiny.root / "old").mkdir()
    (tiny.root / "old/sitecustomize.py").write_text(
        "import platform\nplatform.libc_ver = lambda: ('glibc', '2.17')"
    )
    old = {"PYTHONPATH": tiny.root / "old"}
    assert "glibc 2.17" in tiny.run("make", "--torch", "2.4", env=old, code=3).stderr
    assert not tiny.server.requests
    tiny.run("lock", "--torch", "2.4", env=old)


def test_the_environment_may_lie_elsewhere_and_outlives_its_link(tiny, tiny_lock):
    for name in ("scratch", "out"):
        (tiny.root / name).mkdir()
    (tiny.root / "out/.envbuilder").symlink_to(tiny.root / "scratch")
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    (tiny.root / "out/env").unlink()
    assert "Nothing has changed" in tiny.run("make", "--out", "out").stdout
    tiny.run("run", "out", "python", "-c", "import torch")


def test_a_make_that_waited_takes_the_lock_that_is_there_now(tiny, tiny_lock):
    tiny.run("lock", "--torch", "2.8", "--out", "newer")
    (tiny.root / "out/.envbuilder").mkdir(parents=True)
    shutil.copy(tiny_lock, tiny.root / "out")
    with FileLock(tiny.root / "out/.envbuilder/lock"):
        child = tiny.start("make", "--out", "out", "--json")
        assert any("Wait for another" in line for line in child.stderr)
        shutil.copy(tiny.root / "newer/conda-lock.yml", tiny.root / "out")
    assert json.loads(child.communicate(timeout=60)[0])["stack"]["torch"] == "2.8.0"


def test_make_lock_and_certify_withdraw_a_certificate_to_one_path(tiny, tiny_lock):
    out = tiny.root / "out"
    tiny.run("make", "--lock", tiny_lock, "--out", out)
    for command in (["certify", out], ["make", "--update", "--with", "peft", "--out", out], None):
        before = (out / "certificate.json").read_text()
        tiny.run(*command or ["lock", "--update", "--torch", "2.8", "--out", out])
        assert list(out.rglob("previous-certificate.json")) == [out / "logs/previous-certificate.json"]
        assert (out / "logs/previous-certificate.json").read_text() == before
