"""Which node is at fault, and what would mend it. Nodes go by number here, since a certificate names no host."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envbuilder.certify.nodes.agent import NodeFacts
from envbuilder.lock.model import Lock
from envbuilder.matrix import load_matrix
from envbuilder.support.stack import Hardware

_SLOW_LINK, _SLOW_GPU = 5, 3  # times slower than the others
# Above these many bytes a second, a link's time is too short to tell from a busy machine's pauses.
_FAST_ENOUGH = {"gloo": 4e7, "nccl": 6e9}


@dataclass(frozen=True)
class Fault:
    node: int  # from 0
    message: str  # follows the node's name
    fix: str = ""


class NodesFailed(Exception):
    def __init__(self, faults: Sequence[Fault]) -> None:
        self.faults = faults


def require_none(faults: Sequence[Fault]) -> None:
    if faults:
        raise NodesFailed(faults)


def numbered(nodes: Sequence[int]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(str(node + 1) for node in nodes)}"


def unfit(facts: Sequence[NodeFacts], slots: Sequence[int | None], lock: Lock, version: str) -> list[Fault]:
    faults, any_gpu = [], any(node.machine.gpu_present for node in facts)
    remake = "Install this lock there, at the same path: `envbuilder make --lock`, or a pack."
    identities = [(node.hostname, node.addresses) for node in facts]
    for number, (node, wanted) in enumerate(zip(facts, slots, strict=True)):
        machine, found = node.machine, []
        if node.envbuilder != version:
            found.append(
                (f"has envbuilder {node.envbuilder}, not {version}", "Install the same on each node.")
            )
        if (first := identities.index(identities[number])) != number:
            found.append((f"is the same machine as {numbered([first])}", "List each machine once."))
        if not node.lock_digest:
            found.append(("has no environment at that path", remake))
        elif node.lock_digest != lock.digest:
            found.append((f"is on another lock: {node.lock_digest[:22]}, not {lock.digest[:22]}", remake))
        if any_gpu and not machine.gpus:
            found.append(
                ("shows no working GPU, and the job is for GPUs", "See what `nvidia-smi` says there.")
            )
        elif any_gpu and (wanted or 0) > (count := len(machine.gpus)):
            found.append(
                (f"has {count} GPU(s) for {wanted} slots", f"See `nvidia-smi`, or set slots={count}.")
            )
        hardware = Hardware(gpus=machine.gpus, driver=machine.driver)
        for problem in load_matrix().problems(lock.stack, hardware):
            fix = "Give it the driver and GPUs of the others, or lock for it with --gpu and --driver."
            found.append((f"cannot run this stack: {problem.message.rstrip('.')}", fix))
        faults += [Fault(number, *fault) for fault in found]
    return faults


def unreachable(
    facts: Sequence[NodeFacts], reached: Mapping[tuple[int, str], set[int]], out: str
) -> list[Fault]:
    """`reached` has the nodes that can connect to each (node, interface). `out` says how to leave a node out."""
    faults, everyone = [], set(range(len(facts)))
    broken = {  # (from, to)
        (peer, number)
        for number, node in enumerate(facts)
        for peer in everyone - {number} - reached.get((number, node.interface or ""), set())
    }
    for number, node in enumerate(facts):
        peers = everyone - {number}
        usable = [name for name in node.addresses if reached.get((number, name), set()) >= peers]
        if usable and all((peer, number) in broken for peer in peers):
            what = f"uses the interface {node.interface}, where no other node can reach it"
            what = what if node.interface else f"has no interface that {node.setting} names"
            faults.append(Fault(number, what, f"Set {node.setting}={usable[0]}."))
    broken = {pair for pair in broken if not {fault.node for fault in faults}.intersection(pair)}
    while broken:  # the fewest nodes that explain every connection that failed
        counts = Counter(node for pair in sorted(broken) for node in (*pair, pair[1]))
        number = max(counts, key=lambda node: (sum(node in pair for pair in broken), counts[node], node))
        lost = sorted({other for pair in broken if number in pair for other in pair} - {number})
        node = facts[number]
        fix = (
            f"Open its firewall to every TCP port, set {node.setting} to a network that all share, or {out}."
        )
        faults.append(
            Fault(number, f"is cut off from {numbered(lost)} on {node.interface or 'any interface'}", fix)
        )
        broken = {pair for pair in broken if number not in pair}
    return faults


def slow(facts: Sequence[NodeFacts], speeds: Sequence[Sequence[Mapping[str, Any]]], out: str) -> list[Fault]:
    """From each rank of each node. A node is slow when its links to both of its neighbours are."""
    faults = []
    links = [max(rate for rank in ranks for rate in rank["links"]) for ranks in speeds]
    usual = statistics.median_high(links)
    for number, (node, rate) in enumerate(zip(facts, links, strict=True)):
        if rate < min(usual / _SLOW_LINK, _FAST_ENOUGH[speeds[0][0]["backend"]]):
            what = f"is slow: it moves {rate / 1e6:.0f} MB/s, and the others {usual / 1e6:.0f} MB/s"
            fix = f"Check its cable and port, set {node.setting} to a faster interface, or {out}."
            faults.append(Fault(number, what, fix))
    gpus = [(number, rank) for number, ranks in enumerate(speeds) for rank in ranks if "gpu" in rank]
    for number, rank in gpus:
        usual = statistics.median_high(one["flops"] for _, one in gpus if one["gpu"] == rank["gpu"])
        if rank["flops"] < usual / _SLOW_GPU:
            what = f"is slow: its GPU {rank['index']} computes at {rank['flops'] / usual:.0%} of the others' speed"
            faults.append(
                Fault(number, what, f"Look for heat, a power cap or another job in `nvidia-smi`, or {out}.")
            )
    return faults


def nccl_choice(log: str) -> tuple[str | None, str | None]:
    """The interface and the transport. NCCL tells them nowhere but in its log."""
    interface = re.search(r"NCCL INFO Bootstrap ?: Using +(?:\[\d+\])?([^\s:]+):", log)
    transport = re.search(r"NCCL INFO Using network (.+)", log)
    return interface[1] if interface else None, transport[1].strip() if transport else None


def on_sockets(facts: Sequence[NodeFacts], transports: Sequence[str | None]) -> list[Fault]:
    if sum(node.infiniband for node in facts) < 2:
        return []
    words = {
        "Socket": "fell back to TCP sockets in NCCL, though the nodes have InfiniBand",
        None: "has no word in NCCL's log of whether it uses InfiniBand",
    }
    return [
        Fault(number, words[transport], node.infiniband_fix)
        for number, (node, transport) in enumerate(zip(facts, transports, strict=True))
        if transport in words
    ]


def stopped_job(
    jobs: Sequence[Mapping[str, Any]], ranks: Sequence[int], seconds: float, out: str
) -> list[Fault]:
    """Why torchrun's job came to no result. The other nodes' errors only echo the first."""
    errors = [
        (rank["failure"], n) for n, job in enumerate(jobs) for rank in job["results"] if "failure" in rank
    ]
    crashed = [n for n, job in enumerate(jobs) if job["status"] and n not in {number for _, number in errors}]
    if crashed:
        fix = f"It may have run out of memory. Read its log, or {out}."
        return [
            Fault(n, f"lost a rank: torchrun ended with status {jobs[n]['status']}", fix) for n in crashed
        ]
    if errors:
        failure, number = min(errors, key=lambda error: error[0]["time"])
        return [Fault(number, f"failed in rank {failure['rank']}: {failure['message']}", failure["fix"])]
    progress = [
        min(len(rank["passed"]) for rank in job["results"])
        if len(job["results"]) == count
        else job["ready"] - 2
        for job, count in zip(jobs, ranks, strict=True)
    ]
    if len(set(progress)) == 1:
        fix = "Raise --time-limit. If they hang, the nodes' logs show where each rank stood."
        return [Fault(0, f"did not finish in {seconds:g} s, and no other node did", fix)]
    behind = [number for number, done in enumerate(progress) if done == min(progress)]
    what = f"is slow: the others waited for it until the limit of {seconds:g} s"
    return [Fault(number, what, f"Raise --time-limit, or {out}.") for number in behind]
