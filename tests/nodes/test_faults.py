"""Finding the node at fault, from what the nodes report. It includes hardware that the test hosts lack."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder import __version__, host
from envbuilder.certificate.evidence import grade
from envbuilder.certificate.levels import ACROSS_NODES
from envbuilder.certificate.model import Certificate, Check, Machine, Nodes
from envbuilder.certify.nodes import faults, hosts, network
from envbuilder.certify.nodes.agent import NodeFacts
from envbuilder.lock.file import read_lock
from envbuilder.matrix import Gpu, load_matrix
from envbuilder.support.errors import BadInput
from tests.support.certificates import certificate

H100 = Gpu(name="NVIDIA H100", capability="9.0")


def node(number, digest="", gpus=(H100, H100), driver="550.54.15", **changes):
    machine = Machine(gpu_present=bool(gpus), gpus=gpus, driver=driver, cpu="x", kernel="6", glibc="2.36")
    facts = {"envbuilder": __version__, "hostname": f"n{number}", "machine": machine, "lock_digest": digest}
    facts |= {"addresses": {"eth0": f"10.0.0.{number}", "ib0": f"10.1.0.{number}"}, "interface": "ib0"}
    facts |= {"port": 1, "token": "", "job_port": 2, "infiniband": True, "infiniband_fix": "Unset it."}
    return NodeFacts(**facts | changes)


def blamed(found):
    return [fault.node for fault in found]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"driver": "470.57.02"}, "cannot run this stack"),
        ({"gpus": (Gpu(name="Tesla T4", capability="7.5"),) * 2}, "does not serve the Tesla T4"),
        ({"gpus": (H100,)}, "has 1 GPU(s) for 2 slots"),
        ({"gpus": (), "driver": None}, "no working GPU"),
        ({"envbuilder": "0.0.1"}, "has envbuilder 0.0.1"),
        ({"lock_digest": None}, "no environment"),
        ({"hostname": "n0", "addresses": node(0).addresses}, "the same machine as node 1"),
    ],
)
def test_an_unfit_node_is_named(tiny_lock, odd, words):
    lock = read_lock(tiny_lock)
    facts = [node(0, lock.digest), node(1, lock.digest, **odd), node(2, lock.digest)]
    found = faults.unfit(facts, [2, 2, None], lock, __version__)
    assert set(blamed(found)) == {1}
    assert words in found[0].message


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data(), st.integers(3, 12), st.booleans())
def test_exactly_the_nodes_that_are_cut_off_or_on_the_wrong_interface_are_named(data, count, other_works):
    everyone = set(range(count))
    bad = data.draw(st.sets(st.sampled_from(sorted(everyone)), max_size=(count - 1) // 2))
    reached = {(n, "ib0"): {n} if n in bad else everyone - bad for n in everyone}
    reached |= {(n, "eth0"): everyone if other_works else {n} for n in everyone}
    found = faults.unreachable([node(n) for n in everyone], reached, "leave it out")
    assert sorted(blamed(found)) == sorted(bad)
    assert all((fault.fix == "Set NCCL_SOCKET_IFNAME=eth0.") == other_works for fault in found)


@pytest.mark.parametrize(
    ("names", "setting", "chosen"),
    [
        ("lo docker0 eno1 ib0", "", "ib0"),
        ("lo docker0 eno1", "", "eno1"),
        ("lo docker0", "", "docker0"),
        ("lo eth10 eth1", "eth1", "eth10"),
        ("lo eth10 eth1", "=eth1", "eth1"),
        ("lo usb0 eth0", "^lo,usb", "eth0"),
        ("lo eth0", "bond", None),
    ],
)
def test_the_interface_that_nccl_takes(names, setting, chosen):
    assert network.nccl_interface(names.split(), setting) == chosen


@pytest.mark.parametrize(
    "bootstrap", ["Bootstrap : Using ib0:10.1.0.2<0>", "Bootstrap: Using ib0:10.1.0.2<0>"]
)
def test_sockets_fail_only_where_the_nodes_have_infiniband(bootstrap):
    log = f"n1:7:7 [0] NCCL INFO {bootstrap}\nn1:7:9 [0] NCCL INFO Using network Socket\n"
    assert faults.nccl_choice(log) == ("ib0", "Socket")
    with_it, without = ([node(n, infiniband=has) for n in range(3)] for has in (True, False))
    assert blamed(faults.on_sockets(with_it, ["IB", "Socket", None])) == [1, 2]
    assert faults.on_sockets(with_it, ["IB", "IB", "IBext_v8"]) == []
    assert faults.on_sockets(without, ["Socket"] * 3) == []


@pytest.mark.parametrize(
    ("state", "layer", "has"),
    [("4: ACTIVE", "InfiniBand", True), ("1: DOWN", "InfiniBand", False), ("4: ACTIVE", "Ethernet", False)],
)
def test_infiniband_is_a_port_that_is_active(tmp_path, monkeypatch, state, layer, has):
    port = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{layer}\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert network.has_infiniband() == has
    assert (network.infiniband_fix() == "Unset NCCL_IB_DISABLE.") == has


def test_a_slow_gpu_and_a_slow_link_are_named_and_their_neighbours_are_not():
    def rank(links, flops=5e13):
        return {"backend": "nccl", "links": links, "gpu": "H100", "index": 0, "flops": flops}

    speeds = [[rank([2e10, 1e8])], [rank([1e8, 1e8])], [rank([1e8, 2e10]), rank([], 1e13)]]
    assert blamed(faults.slow([node(n) for n in range(3)], speeds, "")) == [1, 2]


def job(*ranks, status=None, ready=True):
    return {"status": status, "ready": ready, "results": [{"passed": {}, **rank} for rank in ranks]}


def failure(time):
    return {"failure": {"rank": 0, "message": "it broke", "fix": "", "time": time}}


@pytest.mark.parametrize(
    "jobs",
    [
        [job(), job(ready=False)],
        [job({}), job()],
        [job(failure(2), status=1), job(failure(1), status=1)],
        [job(failure(1), status=1), job({}, status=1)],
    ],
    ids=["late to start", "late to import", "failed first", "crashed"],
)
def test_a_job_that_stops_is_put_down_to_the_node_that_the_others_waited_for(jobs):
    assert blamed(faults.stopped_job(jobs, [1, 1], 60, "")) == [1]


def test_a_certificate_that_names_nodes_needs_their_checks_on_that_many_ranks():
    alone = Certificate.model_validate(certificate(load_matrix().rows()[0]))
    checks = [
        Check(name=name, status="passed", seconds=1, details={"world_size": 4}) for name in ACROSS_NODES
    ]

    def level(ranks, checks):
        nodes = Nodes(count=2, ranks=ranks, via="ssh")
        return grade(alone.model_copy(update={"nodes": nodes, "checks": (*alone.checks, *checks)}))

    assert [level(4, checks), level(16, checks), level(4, checks[:-1])] == ["compiled", "failed", "failed"]


def test_a_hostfile_as_an_editor_saves_it(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n a.example\tSLOTS=8 # new\r\nme@10.0.0.2")
    assert hosts.read_hostfile(tmp_path / "hosts") == [hosts.Node("a.example", 8), hosts.Node("me@10.0.0.2")]


@pytest.mark.parametrize("text", ["", "a", "a\nA", "a\n-oProxyCommand=x", "a\nb slots=0", "a\nb;c", "a\nb 8"])
def test_a_bad_hostfile_is_refused(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(BadInput, match="hosts"):
        hosts.read_hostfile(tmp_path / "hosts")
