"""Packs of the tiny stack. Their runtime is the real one, so it is downloaded."""

import json
import os
import shutil
import subprocess
import tarfile
import zipfile
import zlib
from types import SimpleNamespace

import pytest

from envbuilder.pack import archive, runtime
from envbuilder.sources.mirrors import find_sources
from tests.support import packages
from tests.support.tiny import ROW_FROM_INDEX, Tiny

pytestmark = pytest.mark.slow
TOOLS = ("cksum", "head", "mkdir", "mv", "rm", "tail", "tar", "uname", "cat")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """From a lock alone, through a mirror with a password, and with a wheel from the home folder."""
    tiny = Tiny(tmp_path_factory.mktemp("packer"))
    for path in runtime.fetch_files("2.28", find_sources(), tiny.root / "runtime.log"):
        shutil.copytree(path.parent, tiny.cache / "source-archives" / path.parent.name)
    tiny.use(tiny.server.url.replace("://", "://me:hunter2secret@"))
    name, data = packages.wheel("ours", "1.0")
    (tiny.home / name).write_bytes(data)
    tiny.run("lock", "--id", ROW_FROM_INDEX, "--with", tiny.home / name, "--out", tiny.home / "stack")
    answer = tiny.json("pack", tiny.home / "stack", "--out", "first.run")
    tiny.server.close()
    (tiny.home / name).unlink()
    tools = tiny.root / "tools"
    tools.mkdir()
    for tool in TOOLS:
        (tools / tool).symlink_to(shutil.which(tool))
    env = {"PATH": str(tools), "HOME": "/nonexistent", "LD_LIBRARY_PATH": tiny.env.get("LD_LIBRARY_PATH", "")}
    yield SimpleNamespace(tiny=tiny, file=tiny.root / "first.run", digest=answer["lock_digest"], env=env)
    shutil.rmtree(tiny.root)


@pytest.fixture
def run(packed, tmp_path):
    def command(*words, code=0):
        done = subprocess.run(words, cwd=tmp_path, env=packed.env, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    yield command
    shutil.rmtree(tmp_path)


def members(pack):
    with pack.open("rb") as file:
        file.seek(8192)
        with tarfile.open(fileobj=file, mode="r|") as tar:
            found = {one.name: one.isfile() and zlib.crc32(tar.extractfile(one).read()) for one in tar}
    with zipfile.ZipFile(pack) as files:
        return found | {one.filename: one.CRC for one in files.infolist()}


def test_several_ranks_make_one_environment_with_no_python_on_path(packed, run, tmp_path):
    command = [packed.file, "--out", "here", "--build-only", "--json"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=packed.env, text=True, **pipes) for _ in range(3)]
    said = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0, 0], said
    assert {json.loads(out)["lock_digest"] for out, _ in said} == {packed.digest}
    assert sum("Unpack the files" in err for _, err in said) == 1
    assert len(list(tmp_path.glob("here/.envbuilder/runtime-*"))) == 1
    assert not [
        path for path in tmp_path.glob("here/.envbuilder/*") if path.name.startswith(("work", "cache"))
    ]
    run("here/envbuilder", "run", "here", "--", "python", "-c", "import ours, deepspeed")
    checked = run("here/envbuilder", "certify", "here", "--only", "lock", "--out", "checked", "--json")
    assert json.loads(checked.stdout)["checks"][0]["status"] == "passed"
    assert "came in a pack" in run("here/envbuilder", "make", "--torch", "2.4", code=2).stderr


def test_the_same_lock_gives_the_same_bytes_from_another_folder_and_umask(packed):
    tiny, before = packed.tiny, os.umask(0o077)
    try:
        (tiny.root / "elsewhere").mkdir()
        shutil.copy(tiny.home / "stack/conda-lock.yml", tiny.root / "elsewhere")
        tiny.run("pack", "elsewhere", "--out", "second.run")
    finally:
        os.umask(before)
    assert members(tiny.root / "second.run") == members(packed.file)
    assert subprocess.run(["cmp", packed.file, tiny.root / "second.run"]).returncode == 0


def test_it_holds_no_credential_and_no_path_of_this_machine(packed):
    data = packed.file.read_bytes()
    assert [
        word for word in ("hunter2secret", str(packed.tiny.root), os.getcwd()) if word.encode() in data
    ] == []


@pytest.mark.parametrize("where", ["script", "runtime", "wheel", "cut"])
def test_a_cut_or_altered_pack_is_refused_before_anything_is_written(packed, run, tmp_path, where):
    data = bytearray(packed.file.read_bytes())
    if where == "cut":
        del data[-1:]
    else:
        data[{"script": data.index(b"Usage"), "runtime": len(data) // 2, "wheel": -9000}[where]] ^= 1
    (tmp_path / "bad.run").write_bytes(data)
    assert "cut short or was altered" in run("/bin/sh", "bad.run", "--out", "here", code=1).stderr
    assert os.listdir(tmp_path) == ["bad.run"]


@pytest.mark.sweep
@pytest.mark.parametrize("member", ["files/torch/", "conda/linux-64/python-", "built/deepspeed/"])
def test_a_swapped_file_is_refused_though_the_checksum_was_mended(packed, run, tmp_path, member):
    with zipfile.ZipFile(packed.file) as old, packed.file.open("rb") as file:
        start = min(one.header_offset for one in old.infolist())
        (tmp_path / "bad.run").write_bytes(file.read(start))
        with (tmp_path / "bad.run").open("r+b") as bad:
            bad.seek(start)
            with zipfile.ZipFile(bad, "w") as new:
                for name in old.namelist():
                    new.writestr(name, old.read(name) + b"\0" * name.startswith(member))
    archive.seal(tmp_path / "bad.run")
    said = run("/bin/sh", "bad.run", "--out", "here", "--build-only", code=1).stderr
    assert "hash" in said.lower() or "not the file that was packed" in said
    assert not (tmp_path / "here/env").exists()


def test_bad_flags_and_other_peoples_files_are_refused(packed, run, tmp_path):
    assert packed.digest in run(packed.file, "--help").stdout
    for flags in ((), ("--out",), ("--out", "here", "--torch", "2.4")):
        run(packed.file, *flags, code=2)
    assert os.listdir(tmp_path) == []
    (tmp_path / "mine/env").mkdir(parents=True)
    assert "not written by envbuilder" in run(packed.file, "--out=mine", code=2).stderr
    assert not list(tmp_path.glob("mine/.envbuilder/runtime-*"))
    (tmp_path / "notes.txt").write_text("mine")
    tiny = packed.tiny
    assert (
        "is not a pack"
        in tiny.run("pack", tiny.home / "stack", "--out", tmp_path / "notes.txt", code=2).stderr
    )


def test_the_runtime_takes_few_files_of_a_quota(packed):
    assert len(members(packed.file)) < 2500
