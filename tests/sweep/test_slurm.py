import json
import os
import re
import subprocess
import sys

import pytest

from envbuilder.sweep.slurm import SlurmOptions
from envbuilder.sweep.state import RowFolder, RowStatus
from tests.support.tiny import ROW
from tests.sweep import cluster

REAL_ROW = "torch2.4.1-cu121-cuda12.4-py3.11"
OFFLINE = """
import socket
assert [name for _, name in socket.if_nameindex()] == ["lo"], "this node has a network"
"""
# A row's name says what its check does.
STEERED = """
import pathlib, sys, time
folder = pathlib.Path(sys.prefix).resolve().parents[1]
(folder / "checking").touch()
if folder.name.endswith("fails"):
    sys.exit("loss went up")
if not folder.name.endswith("passes"):
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def slurm():
    if reason := cluster.missing():
        pytest.skip(reason)
    with cluster.Cluster() as running:
        yield running


def rows(report):
    return {row["id"].rpartition("-")[2]: row for row in report["rows"]}


def levels(report):
    return {name: row["level"] for name, row in rows(report).items()}


def test_options_are_passed_through_and_gpus_raise_the_bar():
    asked = SlurmOptions("a100", "a100:2", "30", "lab", ["--mem=8G"])
    assert asked.options[2:] == [
        "--partition=a100",
        "--gres=gpu:a100:2",
        "--time=30",
        "--account=lab",
        "--mem=8G",
    ]
    assert asked.level == SlurmOptions(more=["--gpus-per-node=1"]).level == "certified"
    assert SlurmOptions().level == SlurmOptions(gpus="0").level == "compiled"


def test_without_slurm_nothing_is_built(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "sbatch is not on PATH" in cli("run", "--slurm", code=3).err
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_every_way_that_a_task_can_end(tiny, slurm):
    tiny.env["PATH"] = f"{slurm.bin}:{tiny.env['PATH']}"
    names = ["late", "cancelled", "shot", "passes", "fails", "unstarted"]
    (tiny.root / "team.yml").write_text(
        json.dumps({"axes": {"torch": "2.4"}, "extras": {n: [] for n in names}})
    )
    (tiny.root / "check.py").write_text(OFFLINE + STEERED)
    command = ["matrix", "run", "--slurm", "--matrix", "team.yml", "--check", "check.py"]
    assert "Slurm refuses" in tiny.run(*command, "--partition", "absent", code=2).stderr
    assert "Slurm refuses" in tiny.run(*command, "--gpus", "1", code=2).stderr
    assert not (tiny.root / "sweep").exists()

    command += ["--partition", "work", "--time", "5", "--account", "lab", "--sbatch=--hold"]
    assert set(levels(tiny.json(*command, "--no-wait")).values()) == {"queued"}
    tiny.server.close()
    array, *passed_through = slurm.run("squeue", "--noheader", "--format=%F %P %l %a").split()
    assert passed_through == ["work", "5:00", "lab"]
    task = {name: f"{array}_{index}" for index, name in enumerate(names)}
    slurm.run("scancel", task["unstarted"])
    slurm.run("scontrol", "release", array)
    waiting = tiny.start(*command, *(f"*-{name}" for name in names[:5]), "--json")
    slurm.until(lambda: all((tiny.root / f"sweep/{ROW}-{name}/checking").exists() for name in names[:3]))
    slurm.run("scontrol", "update", f"JobId={task['late']}", "EndTime=now+1")
    slurm.run("scancel", task["cancelled"])
    shot = slurm.run("squeue", "--noheader", "--format=%A", f"--job={task['shot']}")
    for line in slurm.run("scontrol", "listpids", shot).splitlines()[1:]:
        subprocess.run(["kill", "-KILL", line.split()[0]], capture_output=True)
    out, err = waiting.communicate(timeout=150)
    assert waiting.returncode == 1, err
    assert "Submitted" not in err

    ended = {
        "late": "timed-out",
        "cancelled": "cancelled",
        "shot": "killed",
        "passes": "compiled",
        "fails": "failed",
    }
    assert levels(json.loads(out)) == ended
    assert [path.parent.name for path in (tiny.root / "sweep").glob("*/env")] == [f"{ROW}-unstarted"]
    report = tiny.json("matrix", "report", "sweep")
    assert levels(report) == {**ended, "unstarted": "never-started"}
    assert "loss went up" in rows(report)["fails"]["results"][0]["failures"][0]["cause"]
    page = (tiny.root / "report/index.html").read_text()
    assert re.search(r"(was cancelled|no longer known to Slurm), and its checks never started", page)
    elsewhere = tiny.json("matrix", "report", "sweep", env={"PATH": str(tiny.launcher.parent)})
    assert levels(elsewhere) == {**ended, "unstarted": "queued"}


@pytest.mark.sweep
def test_a_real_row_is_checked_with_no_network(slurm, tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    command = [sys.executable, "-m", "envbuilder", "matrix", "run", REAL_ROW, "--slurm", "--json"]
    command += ["--check", "offline.py", "--sbatch=--cpus-per-task=2", "--cache-limit", "100000"]
    env = {**os.environ, "PATH": f"{slurm.bin}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads((tmp_path / "sweep" / REAL_ROW / "certificate.json").read_text())["checks"]
    assert {"zero3", "script:offline.py"} <= {
        check["name"] for check in checks if check["status"] == "passed"
    }
    assert not (tmp_path / "sweep" / REAL_ROW / ".envbuilder").exists()


@pytest.mark.parametrize("option", ["--clusters=far", "--cluster=far", "-Mfar"])
def test_a_row_queued_on_another_cluster_is_looked_for_there(cli, stacks, tmp_path, monkeypatch, option):
    """A second real cluster would need an accounting database, so squeue is a stand-in."""
    job, stack = "envbuilder-ab_0", stacks[0]
    answer = (
        "case $* in *--clusters=far*) echo 'CLUSTER: far'; echo 'envbuilder-ab|7_0|PENDING|Priority' ;; esac"
    )
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    clusters = SlurmOptions(more=[option]).clusters
    status = RowStatus(id=stack.id, stack=stack, command="make", state="queued", job=job, clusters=clusters)
    RowFolder(tmp_path / "sweep" / stack.id).write(status)
    assert cli("report", "sweep", "--json").json()["counts"] == {"queued": 1}
