import json
import signal
import threading
import time

import pytest

from envbuilder import host
from envbuilder.matrix import Gpu, Hardware
from envbuilder.support import cache, process
from envbuilder.support.progress import Reporter
from envbuilder.sweep import local
from envbuilder.sweep.cache_limit import CacheLimit
from tests.support.tiny import NEWER_ROW, ROW


def levels(report):
    return {row["id"]: row["level"] for row in report["rows"]}


def test_a_sweep_is_interrupted_resumes_and_records(tiny):
    sweep, steering = tiny.root / "sweep", tiny.root / "sweep/build-should"
    sweep.mkdir()
    steering.write_text("hang")
    command = ["matrix", "run", ROW, "--record", tiny.matrices, "--cache-limit", "0"]
    running = tiny.start(*command)
    while not (sweep / "build-child").exists():
        assert running.poll() is None, running.communicate()
        time.sleep(0.05)
    running.send_signal(signal.SIGTERM)
    running.communicate()
    assert running.returncode == 130
    assert json.loads((sweep / ROW / "row.json").read_text())["state"] == "interrupted"

    steering.unlink()
    stale = tiny.matrices / f"results/{ROW}/other-gpu.json"
    stale.parent.mkdir(parents=True)
    stale.write_text('{"level": "failed"}')
    pins = tiny.matrices / f"pins/{ROW}.txt"
    pins.parent.mkdir()
    pins.write_text(f"{'0' * 64}  old-1.0-py3-none-any.whl\n")
    assert levels(tiny.json(*command, "--no-pins")) == {ROW: "compiled"}
    kept = {path.name for path in (sweep / ROW).iterdir()}
    assert kept >= {"conda-lock.yml", "certificate.json", "logs"}
    assert not kept & {"env", "activate", ".envbuilder"}
    assert not list((tiny.cache / "wheel-packages").glob("*"))
    assert list((tiny.cache / "built-wheels").glob("*/*.whl"))
    assert "torch-2.4.1" in pins.read_text()
    assert "://" not in pins.read_text()
    assert [path.name for path in stale.parent.iterdir()] == ["no-gpu.json"]

    tiny.server.close()
    resumed = tiny.run(*command, "--require", "certified", code=1)
    assert f"kept   [1/1] {ROW}: compiled" in resumed.stderr
    assert tiny.json("matrix", "list", ROW, NEWER_ROW, "--skip-done", tiny.matrices)[0]["id"] == NEWER_ROW


def test_a_sweep_goes_on_after_a_row_that_cannot_be_solved(tiny):
    (tiny.root / "team.yml").write_text("axes: {torch: 2.4}\nextras: {bad: [absent], good: [peft]}\n")
    (tiny.root / "fail.py").write_text("raise SystemExit('not today')")
    report = tiny.json("matrix", "run", "--matrix", "team.yml", "--check", "fail.py", code=1)
    assert levels(report) == {f"{ROW}-bad": "error", f"{ROW}-good": "failed"}
    bad, good = (row["results"][0]["failures"][0] for row in report["rows"])
    assert "absent" in bad["cause"]
    assert good["checks"] == "script:fail.py"
    assert f"--id {ROW}-good --matrix team.yml" in (tiny.root / "sweep/report/index.html").read_text()


@pytest.fixture
def two_gpus(cli, monkeypatch):
    """Two GPUs that this machine lacks, and a make that only says where it ran."""
    gpu, calls = Gpu(name="NVIDIA H100", capability="9.0"), []
    monkeypatch.setattr(host, "hardware", lambda: Hardware(gpus=(gpu, gpu), driver="550.54.15"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    together = threading.Barrier(2, timeout=20)

    def make(arguments, logs, step, variables):
        calls.append(variables["CUDA_VISIBLE_DEVICES"])
        together.wait()
        return process.Finished(-9, "", "", 0, False)

    monkeypatch.setattr(local, "call", make)
    return calls


@pytest.mark.parametrize(("visible", "names"), [(None, {"0", "1"}), ("GPU-a,GPU-b", {"GPU-a", "GPU-b"})])
def test_each_gpu_has_one_row_at_a_time(cli, two_gpus, stacks, monkeypatch, visible, names):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = cli("run", *(stack.id for stack in stacks[:4]), "--json", code=1).json()
    assert set(two_gpus[:2]) == set(two_gpus[2:]) == names
    assert report["counts"] == {"killed": 4}


def test_a_row_that_the_driver_cannot_run_is_not_built(cli, two_gpus):
    report = cli("run", "cuda13.2", "--json", code=1).json()
    assert set(report["counts"]) == {"unfit"}
    assert not two_gpus
    assert "this machine has 2" in cli("run", "--gpus", "3", code=2).err


def test_a_sweep_refuses_bad_input_before_any_work(cli, stacks, tmp_path):
    mine = tmp_path / stacks[0].id / "env"
    mine.mkdir(parents=True)
    assert "not written by a sweep" in cli("run", stacks[0].id, "--out", ".", code=2).err
    assert mine.is_dir()
    assert "go with --slurm" in cli("run", "--partition", "gpu", code=2).err
    assert "no stacks.toml" in cli("run", "--record", ".", code=2).err
    (tmp_path / "stacks.toml").touch()
    (tmp_path / "team.yml").write_text("axes: {torch: 2.8}\nextras: [peft]\n")
    assert "a stack alone" in cli("run", "--matrix", "team.yml", "--record", ".", code=2).err
    assert not (tmp_path / "sweep").exists()


def test_a_cache_in_use_is_left_until_it_is_free(cli, capsys):
    download = cache.part("wheels") / "big"
    download.write_text("x" * 100)
    CacheLimit(100, Reporter()).trim()
    with cache.in_use():
        CacheLimit(99, Reporter()).trim()
    assert download.exists()
    assert "another envbuilder" in capsys.readouterr().err
    CacheLimit(99, Reporter()).trim()
    assert not download.exists()
