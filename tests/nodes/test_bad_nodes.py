"""Real ssh and real Slurm, on the tiny stack: everything that comes before torch."""

import os
import signal

import pytest

from tests.support.nodes import NAMES, until
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow
SSH = ("--hostfile", "hostfile", "--only", "node-network")
SRUN = ("--nodes", "2", "--only", "node-network")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("made"))
    tiny.run("make", "--torch", "2.4", "--out", "out", "--build-only")
    tiny.run("make", "--torch", "2.4", "--with", "peft", "--out", "other", "--build-only")
    tiny.server.close()
    return tiny.root / "out"


@pytest.fixture(scope="module")
def slurm(nodes):
    nodes.start_slurm()


def blamed(done):
    return [line.split()[1] for line in done.err.splitlines() if line.startswith("error: ")]


def test_good_nodes_pass_and_a_selection_earns_no_level(certify, made):
    done = certify(made, *SSH, "--only", "node-lock")
    assert list(done.checks) == ["nodes", "node-network", "node-lock"]
    assert done.json["nodes"] == {"count": 3, "ranks": 3, "via": "ssh"}
    assert done.checks["node-network"]["details"] == {"interfaces": ["data"]}
    assert done.json["level"] == "none"


def test_a_dead_node_is_named(certify, made, nodes):
    nodes.stop("birch", "sshd")
    try:
        done = certify(made, "--hostfile", "hostfile", code=1)
    finally:
        nodes.start_sshd("birch")
    assert blamed(done) == ["birch"]
    assert "node 2 is dead" in done.checks["nodes"]["message"]
    assert "take it out of the hostfile" in done.checks["nodes"]["fix"]
    assert done.json["level"] == "failed"


def test_a_node_that_is_cut_off_from_the_others_is_named(certify, made, nodes):
    routes = "for to in 10.8.0.2 10.8.0.3 10.9.0.2 10.9.0.3; do ip route {} blackhole $to; done"
    with nodes.changed("cedar", routes.format("add"), routes.format("del")):
        done = certify(made, *SSH, code=1)
    assert blamed(done) == ["cedar"]
    assert done.checks["node-network"]["message"] == "node 3 is cut off from nodes 1, 2 on data"


def test_a_node_on_the_wrong_interface_is_named_with_the_setting_that_mends_it(
    certify, made, nodes, tmp_path
):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 birch\n")  # as Debian installs it
    with nodes.changed("birch", f"mount --bind {tmp_path}/hosts /etc/hosts", "umount /etc/hosts"):
        done = certify(made, *SSH, code=1)
        assert blamed(done) == ["birch"]
        assert "uses the interface lo" in done.checks["node-network"]["message"]
        assert done.checks["node-network"]["fix"] == "Set GLOO_SOCKET_IFNAME=data."
        (tmp_path / ".deepspeed_env").write_text("GLOO_SOCKET_IFNAME=data\n")
        certify(made, *SSH)


def test_a_node_on_another_lock_is_named(certify, made, nodes):
    with nodes.changed("cedar", f"mount --bind {made.with_name('other')} {made}", f"umount {made}"):
        done = certify(made, *SSH, code=1)
    assert blamed(done) == ["cedar"]
    assert "is on another lock" in done.checks["nodes"]["message"]


def test_a_node_with_an_edited_file_is_named(certify, made, nodes, tmp_path):
    (tmp_path / "edited.py").write_text("edited = True\n")
    module = next(made.glob("env/lib/python3*/site-packages/hjson/__init__.py"))
    with nodes.changed("birch", f"mount --bind {tmp_path}/edited.py {module}", f"umount {module}"):
        done = certify(made, *SSH, "--only", "node-lock", code=1)
    assert blamed(done) == ["birch"]
    assert "hjson" in done.checks["node-lock"]["message"]


@pytest.mark.sweep
def test_a_node_that_loses_its_cable_during_the_run_is_named_and_cleans_up(certify, made, nodes, tmp_path):
    (tmp_path / "hang.py").write_text(f"import time; open('{tmp_path}/begun', 'w'); time.sleep(900)")
    flags = ("--only", "lock", "--check", "hang.py", "--time-limit", "15")
    running = certify.start(made, "--hostfile", "hostfile", *flags)
    until((tmp_path / "begun").exists)
    with nodes.changed("head", "ip link set mgmt-alder down", "ip link set mgmt-alder up"):
        running.wait(100)
    done = certify.finish(running, 1)
    assert blamed(done) == ["alder"]
    assert "gave no answer in 15 s" in done.err


@pytest.mark.parametrize("how", [("--hostfile", "hostfile"), ("--nodes", "2")])
def test_kill_9_leaves_nothing_running(certify, made, nodes, slurm, tmp_path, how):
    (tmp_path / "hang.py").write_text(f"import time; open('{tmp_path}/begun', 'w'); time.sleep(900)")
    with certify.start(made, *how, "--only", "lock", "--check", "hang.py") as running:
        until((tmp_path / "begun").exists)
        os.kill(running.pid, signal.SIGKILL)
    until(lambda: not nodes.jobs() and not any("hang.py" in line for line in nodes.processes().values()), 60)
    nodes.wait_until_idle()


def test_srun_works_outside_and_inside_an_allocation(certify, made, nodes, slurm):
    assert certify(made, *SRUN, "--salloc=--partition=work").json["nodes"] == {
        "count": 2,
        "ranks": 2,
        "via": "srun",
    }
    nodes.wait_until_idle()
    job = ("salloc", "--quiet", f"--nodes={len(NAMES)}", "--ntasks-per-node=2")
    assert certify(made, *SRUN, within=job).json["nodes"]["count"] == 2
    assert "has 3" in certify(made, "--nodes", "4", within=job, code=2).err
    assert "invalid partition" in certify(made, *SRUN, "--salloc=--partition=absent", code=3).err.lower()


@pytest.mark.sweep
def test_a_node_whose_slurmd_is_dead_is_named(certify, made, nodes, slurm):
    nodes.stop("birch", "slurmd")
    done = certify(made, *SRUN, "--salloc=--nodelist=alder,birch", code=1)
    assert blamed(done) == ["birch"]
    assert "--exclude" in done.checks["nodes"]["fix"]
