"""The whole flow on the tiny stack."""

import json
import os
import shutil
import subprocess

from envbuilder import __version__
from envbuilder.lock.file import read_lock
from tests.support import packages
from tests.support.tiny import NEWER_ROW, ROW, SITE

SHOW_TORCH = ["python", "-c", "import torch; print(torch.__version__)"]


def test_one_command_gives_a_checked_environment(tiny):
    done = tiny.run("make", "--torch", "2.4", "--cuda", "12.4")
    folder = tiny.root / ROW
    assert {"conda-lock.yml", "activate", "env", "certificate.json", "logs"} <= set(os.listdir(folder))
    certificate = json.loads((folder / "certificate.json").read_text())
    assert certificate["lock_digest"] == read_lock(folder / "conda-lock.yml").digest
    assert f"envbuilder run ./{ROW} --" in done.stdout
    assert "DeepSpeed 0.15.4" in done.stderr
    assert "\x1b" not in done.stderr
    assert tiny.run("run", ROW, "--", *SHOW_TORCH).stdout == "2.4.1\n"
    tiny.run("run", ROW, "--", "sh", "-c", "exit 7", code=7)
    assert "no-such-tool" in tiny.run("run", ROW, "--", "no-such-tool", code=2).stderr
    assert "holds no environment" in tiny.run("run", "elsewhere", "--", "true", code=2).stderr


def test_a_lock_installs_through_another_mirror_with_the_same_digest(tiny, tiny_lock):
    tiny.server.add(packages.wheel("hjson", "9.0"))
    certificate = tiny.json("make", "--lock", tiny_lock, "--out", "out")
    assert certificate["lock_digest"] == read_lock(tiny_lock).digest
    assert (tiny.root / "out/env" / SITE / "hjson-3.1.dist-info").is_dir()
    assert not any("repodata" in path for path in tiny.server.requests)
    assert "does not match" in tiny.run("make", "--lock", tiny_lock, "--torch", "2.8", code=2).stderr


def test_nothing_is_done_twice_and_a_warm_cache_needs_no_network(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "first")
    tiny.server.close()
    assert "from the cache" in tiny.run("make", "--lock", tiny_lock, "--out", "second").stderr
    first, second = (tiny.root / name / "env" / SITE / "torch/__init__.py" for name in ("first", "second"))
    assert not first.samefile(second)
    again = tiny.run("make", "--out", "first")
    assert "Nothing has changed" in again.stdout
    assert "done " not in again.stderr
    assert "no GPU" in tiny.run("make", "--out", "first", "--require", "certified", code=1).stderr


def test_an_existing_lock_is_solved_again_only_with_update(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    for other in (["--torch", "2.8"], ["--native"], ["--gpu", "12.0"]):
        assert "--update" in tiny.run("make", "--out", "out", *other, code=2).stderr
    done = tiny.run("make", "--out", "out", "--with", "datasets", "--update")
    assert "from the cache" in done.stderr  # an extra, even one that moves fsspec, rebuilds no op
    assert read_lock(tiny.root / "out/conda-lock.yml").stack.id == ROW
    done = tiny.run("make", "--out", "out", "--torch", "2.8", "--update")
    assert "0.15.4: compiled" in done.stderr
    assert read_lock(tiny.root / "out/conda-lock.yml").stack.id == NEWER_ROW
    assert tiny.run("run", "out", *SHOW_TORCH).stdout == "2.8.0\n"
    assert len({path.resolve() for path in tiny.root.glob("out/.envbuilder/env-*")}) == 1


def test_drift_is_named_and_mended_and_the_users_files_are_kept(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    site = tiny.root / "out/env" / SITE
    edited = site / "torch/__init__.py"
    before = edited.stat()
    edited.write_text(edited.read_text().replace("2.4.1", "6.6.6"))
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    (site / "mine.py").write_text("precious")
    done = tiny.run("make", "--out", "out")
    assert "torch: changed torch/__init__.py" in done.stderr
    assert tiny.run("run", "out", *SHOW_TORCH).stdout == "2.4.1\n"
    assert [path.read_text() for path in tiny.root.glob(f"out/saved-*/{SITE}/mine.py")] == ["precious"]


def test_another_gpu_voids_the_standing_certificate(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    smi = tiny.launcher.with_name("nvidia-smi")
    smi.write_text("#!/bin/sh\necho 'NVIDIA H100, 9.0, 580.95.05'\n")
    smi.chmod(0o755)
    done = tiny.run("make", "--out", "out", env={"CUDA_VISIBLE_DEVICES": None})
    assert "Run the checks" in done.stderr
    assert "Install" not in done.stderr
    smi.write_text("#!/bin/sh\necho 'Tesla T4, 7.5, 580.95.05'\n")
    done = tiny.run("make", "--out", "out", env={"CUDA_VISIBLE_DEVICES": None}, code=1)
    assert "does not serve the Tesla T4" in done.stderr


def test_a_moved_folder_is_noticed_and_made_again(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    shutil.move(tiny.root / "out", tiny.root / "moved")
    assert "was moved" in tiny.run("run", "moved", "true", code=2).stderr
    assert "moved or copied" in tiny.run("make", "--out", "moved").stderr
    assert tiny.run("run", "moved", *SHOW_TORCH).stdout == "2.4.1\n"


def test_activation_with_and_without_a_shell(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out", "--build-only")
    assert not (tiny.root / "out/certificate.json").exists()
    env = (tiny.root / "out/env").resolve()
    (tiny.home / ".local" / SITE).mkdir(parents=True)
    (tiny.home / ".local" / SITE / "torch.py").write_text("__version__ = 'from ~/.local'")
    theirs = "/host/cuda/lib64:/host/cuda/lib64/stubs:/it's $(here)"
    host = {**tiny.env, "CUDA_HOME": "/host/cuda", "CC": "icc"}
    host["LD_LIBRARY_PATH"] = ":".join(filter(None, [theirs, tiny.env.get("LD_LIBRARY_PATH")]))
    show = 'echo "$CUDA_HOME $CC $(command -v python)"; echo "$LD_LIBRARY_PATH"'
    for shell in ("sh", "bash"):
        script = f"set -u; . out/activate; . out/activate; {show}; deactivate; {show}"
        lines = subprocess.check_output(
            [shell, "-c", script], cwd=tiny.root, env=host, text=True
        ).splitlines()
        assert lines[0] == f"{env}/cuda {env}/bin/gcc {env}/bin/python"
        assert lines[1].startswith(f"{env}/{SITE}/nvidia/cuda_runtime/lib:/host/cuda/lib64:/it's $(here)")
        assert lines[2].startswith("/host/cuda icc")
        assert lines[3] == host["LD_LIBRARY_PATH"]
    code = "import os, torch; print(os.environ['CUDA_HOME'], torch.__version__)"
    assert (
        subprocess.check_output([tiny.root / "out/env/bin/python", "-c", code], env=host, text=True)
        == f"{env}/cuda 2.4.1\n"
    )
    if not os.path.exists("/dev/nvidiactl"):
        assert (
            tiny.run(
                "run", "out", "python", "-c", "import os; print(os.environ['TORCH_CUDA_ARCH_LIST'])"
            ).stdout
            == "8.0;9.0\n"
        )
    assert (env / "cuda/include/cuda.h").read_text() == "conda's"
    assert (env / "cuda/lib64/libcudart.so").read_text() == "the wheel's"


def test_the_cache_is_shown_and_cleared_and_nothing_else(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    (tiny.cache / "notes.txt").write_text("mine")
    assert all(tiny.json("cache")["bytes"][part] for part in ("conda", "wheels", "sources", "built"))
    assert not any(tiny.json("cache", "clear")["bytes"].values())
    assert (tiny.cache / "notes.txt").read_text() == "mine"
    assert "Nothing has changed" in tiny.run("make", "--out", "out").stdout


def test_version_and_errors_as_json(tiny):
    assert tiny.run("--version").stdout == f"envbuilder {__version__}\n"
    error = tiny.json("make", "--torch", "1.9", code=2)
    assert error["exit_code"] == 2
    assert "2.4.1" in error["error"] + error.get("hint", "")
