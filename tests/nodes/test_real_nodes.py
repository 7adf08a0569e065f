"""The real torch 2.4 stack, on three hosts."""

import pytest

from envbuilder.support.paths import PACKAGE
from tests.gpu.stand_in import Gpu, Host

pytestmark = pytest.mark.slow
TRAINING = "node-collectives,node-transport,node-speed,node-zero2,node-zero3"


def test_three_nodes_train_through_ssh(certify, real_folder):
    done = certify(real_folder, "--hostfile", "hostfile", "--only", TRAINING)
    for name in ("node-collectives", "node-zero2", "node-zero3"):
        assert done.checks[name]["details"]["world_size"] == 3
    assert done.checks["node-zero3"]["details"]["errors"]["loss"] < 2e-3
    assert done.checks["node-transport"]["details"] == {"transport": "gloo over TCP", "interfaces": ["data"]}
    assert done.checks["node-speed"]["details"]["all_reduce_gb_per_s"] > 0


def test_a_node_with_a_slow_link_is_named(certify, real_folder, nodes):
    throttle = "tc qdisc add dev data root tbf rate 10mbit burst 16kb latency 200ms"
    with nodes.changed("birch", throttle, "tc qdisc del dev data root"):
        done = certify(real_folder, "--hostfile", "hostfile", "--only", "node-speed", code=1)
    assert done.checks["node-speed"]["message"].startswith("node 2 is slow")
    assert done.err.count("error: ") == done.err.count("error: birch") == 1


@pytest.mark.sweep
def test_three_nodes_earn_compiled_through_ssh(certify, real_folder, tmp_path):
    (tmp_path / "hostfile").write_text("alder slots=2\nbirch slots=1\ncedar slots=1\n")
    done = certify(real_folder, "--hostfile", "hostfile")
    assert (done.json["level"], done.json["nodes"]) == ("compiled", {"count": 3, "ranks": 4, "via": "ssh"})


@pytest.mark.sweep
def test_two_nodes_earn_compiled_through_slurm(certify, real_folder, nodes):
    nodes.start_slurm()
    done = certify(real_folder, "--nodes", "2")
    assert (done.json["level"], done.json["nodes"]) == ("compiled", {"count": 2, "ranks": 2, "via": "srun"})
    nodes.wait_until_idle()


@pytest.mark.sweep
def test_the_gpu_paths_run_on_stand_ins(certify, real_folder, nodes, tmp_path):
    nodes.stop("birch", "sshd")  # the stand-in's NCCL refuses two ranks on one bus, whatever their hosts
    nodes.start_sshd("birch", "-o", f"SetEnv CUDA_VISIBLE_DEVICES=1 ENVBUILDER_CACHE_DIR={tmp_path}/cache")
    variables = Host(tmp_path / "gpu").add_runtime_of(real_folder / "env").variables(Gpu(), Gpu())
    variables["PYTHONPATH"] += f":{PACKAGE.parent}"
    (tmp_path / ".deepspeed_env").write_text(
        "".join(f"{name}={value}\n" for name, value in variables.items())
    )
    (tmp_path / "hostfile").write_text("alder slots=1\nbirch slots=1\n")
    done = certify(real_folder, "--hostfile", "hostfile", "--only", TRAINING)
    assert done.checks["node-network"]["details"] == {"interfaces": ["data"]}
    assert done.checks["node-zero3"]["details"]["backend"] == "nccl"
    assert "reduce_scatter" in done.checks["node-collectives"]["details"]["collectives"]
