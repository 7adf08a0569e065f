"""Run the checks across nodes, cheapest first, and then those of one machine on the first node."""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from envbuilder import __version__, host
from envbuilder.certificate.evidence import grade, parse_certificate
from envbuilder.certificate.levels import ACROSS_NODES, CHECK_SET, NODE_JOB
from envbuilder.certificate.model import SCHEMA, Certificate, Check, Nodes, Subject
from envbuilder.certify import plan, suite
from envbuilder.certify.nodes import faults
from envbuilder.certify.nodes.agent import NodeFacts
from envbuilder.certify.nodes.connection import Agents, connect
from envbuilder.certify.nodes.faults import Fault, NodesFailed, require_none
from envbuilder.certify.nodes.hosts import Hosts
from envbuilder.certify.privacy import Anonymiser
from envbuilder.lock.model import Lock
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter
from envbuilder.support.redact import redact

Details = dict[str, Any]

_ANSWER_SECONDS = 60
_CHECK_SECONDS = 600  # the first of a job's checks imports torch, maybe from a network file system
_POLL_SECONDS = 0.5
_ECHO_SECONDS = 2  # one rank's failure brings down the others: wait to see which came first
_CPU_RANKS = 2  # at most, on each node
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\.?\w)")
_MESSAGE_LENGTH = 1500


class _Run:
    """Each check's method returns what it measured, or raises NodesFailed."""

    def __init__(self, agents: Agents, target: Path, prefix: Path, lock: Lock, limit: int | None) -> None:
        self.agents, self.hosts = agents, agents.hosts
        self.target, self.prefix, self.lock, self.limit = target, prefix, lock, limit
        self.facts: list[NodeFacts] = []
        self.ranks: list[int] = []  # on each node
        self.job: list[str] = []  # the checks that torchrun's job is to run
        self.launched = False

    def nodes(self) -> Details:
        described = self.agents.call_all(
            "describe",
            prefix=str(self.prefix),
            cwd=os.getcwd(),
            variables=self.hosts.variables,
            patience=2 * self.agents.seconds + 10,
        )
        self.facts = [NodeFacts.model_validate(one) for one in described]
        slots = [node.slots for node in self.hosts.nodes]
        require_none(faults.unfit(self.facts, slots, self.lock, __version__))
        self.ranks = [
            wanted or len(node.machine.gpus) if node.machine.gpus else min(wanted or 1, _CPU_RANKS)
            for node, wanted in zip(self.facts, slots, strict=True)
        ]
        return {"machines": [node.machine.model_dump(mode="json") for node in self.facts]}

    def _reach(self, places: Sequence[tuple[int, str]]) -> dict[tuple[int, str], set[int]]:
        peers = [
            (self.facts[n].addresses[name], self.facts[n].port, self.facts[n].token) for n, name in places
        ]
        answers = self.agents.call_all("reach", peers=peers)
        return {place: {n for n, row in enumerate(answers) if row[at]} for at, place in enumerate(places)}

    def network(self) -> Details:
        chosen = [(number, node.interface or "") for number, node in enumerate(self.facts)]
        reached = self._reach([(n, name) for n, name in chosen if name in self.facts[n].addresses])
        if bad := [n for n, name in chosen if len(reached.get((n, name), ())) < len(chosen)]:
            others = [(n, name) for n in bad for name in self.facts[n].addresses if (n, name) not in reached]
            reached |= self._reach(others)
        require_none(faults.unreachable(self.facts, reached, self.hosts.leave_out))
        return {"interfaces": sorted({name for _, name in chosen})}

    def _certify(self, on: Collection[int], flags: Sequence[str]) -> list[Certificate]:
        """The checks of one machine, which keep their own time limits."""

        def on_those(name: str, **arguments: object) -> list[Any]:
            calls = [
                {"call": name, **arguments} if n in on else {"call": "wait"} for n in range(len(self.facts))
            ]
            return [answer for n, answer in enumerate(self.agents.call(calls)) if n in on]

        limit = ["--time-limit", str(self.limit)] if self.limit else []
        on_those("certify", arguments=[str(self.target), *flags, *limit])
        while any(job["status"] is None for job in on_those("poll")):
            time.sleep(_POLL_SECONDS)
        results = [job["results"] for job in on_those("poll")]
        self.last_logs = on_those("logs")
        require_none(
            [
                Fault(number, f"could not run its checks: {logs['output.log'].strip()[-400:]}")
                for number, found, logs in zip(on, results, self.last_logs, strict=True)
                if not found
            ]
        )
        return [parse_certificate(json.dumps(found[0])) for found in results]

    def files(self) -> Details:
        found = self._certify(range(len(self.facts)), ["--only", "lock"])
        require_none(
            [
                Fault(n, f"fails `lock`: {c.message}", c.fix)
                for n, one in enumerate(found)
                for c in one.failures
            ]
        )
        return {}

    def one_machine(self, flags: Sequence[str], logs: Path) -> Certificate:
        (certificate,) = self._certify([0], flags)
        for name, text in self.last_logs[0].items():
            write_text(logs / "checks" / Path(name).name, text)
        return certificate

    def _launch(self) -> None:
        first = self.facts[0]
        meeting = [
            f"--master-addr={first.addresses[first.interface or '']}",
            f"--master-port={first.job_port}",
        ]
        document = {
            "device": "cuda" if first.machine.gpus else "cpu",
            "lock": plan.lock_facts(self.lock),
            "ranks": self.ranks,
            "checks": self.job,
        }
        self.agents.call(
            [
                {
                    "call": "torchrun",
                    "options": [
                        f"--nnodes={len(self.ranks)}",
                        f"--node-rank={n}",
                        f"--nproc-per-node={ranks}",
                        *meeting,
                    ],
                    "plan": {**document, "capabilities": [gpu.capability for gpu in node.machine.gpus]},
                }
                for n, (node, ranks) in enumerate(zip(self.facts, self.ranks, strict=True))
            ]
        )
        self.launched = True

    def _await(self, name: str) -> list[list[Details]]:
        """What each rank of each node measured in this check of the job."""
        if not self.launched:
            self._launch()
        seconds = self.limit or _CHECK_SECONDS
        deadline = time.monotonic() + seconds
        while True:
            jobs = self.agents.call_all("poll")
            found = [
                [rank["passed"][name] for rank in job["results"] if name in rank["passed"]] for job in jobs
            ]
            if list(map(len, found)) == self.ranks:
                return found
            if time.monotonic() > deadline:
                raise NodesFailed(faults.stopped_job(jobs, self.ranks, seconds, self.hosts.leave_out))
            if any(job["status"] or any("failure" in rank for rank in job["results"]) for job in jobs):
                deadline = min(deadline, time.monotonic() + _ECHO_SECONDS)
            time.sleep(_POLL_SECONDS)

    def in_job(self, name: str) -> Details:
        return min((rank for ranks in self._await(name) for rank in ranks), key=lambda rank: rank.pop("rank"))

    def speed(self) -> Details:
        found = self._await("node-speed")
        require_none(faults.slow(self.facts, found, self.hosts.leave_out))
        rates = [rank["all_reduce"] for ranks in found for rank in ranks]
        return {"world_size": len(rates), "all_reduce_gb_per_s": float(f"{min(rates) / 1e9:.3g}")}

    def transport(self) -> Details:
        self._await("node-collectives")
        if not self.facts[0].machine.gpus:
            return {
                "transport": "gloo over TCP",
                "interfaces": sorted({str(n.interface) for n in self.facts}),
            }
        chosen = [faults.nccl_choice("\n".join(logs.values())) for logs in self.agents.call_all("logs")]
        require_none(faults.on_sockets(self.facts, [transport for _, transport in chosen]))
        interfaces, transports = (
            sorted({one or "unknown" for one in both}) for both in zip(*chosen, strict=True)
        )
        return {"transport": f"NCCL over {', '.join(transports)}", "interfaces": interfaces}

    def save_job_logs(self, logs: Path) -> None:
        for number, found in enumerate(self.agents.call_all("logs", lenient=True), 1):
            write_text(suite.log_file(logs, f"node-{number}"), redact("\n".join((found or {}).values())))

    def anonymous(self, text: str) -> str:
        names = {node.name.rpartition("@")[2]: n for n, node in enumerate(self.hosts.nodes)}
        names |= {node.hostname: n for n, node in enumerate(self.facts)}
        names |= {name.partition(".")[0]: n for name, n in names.items() if not _ADDRESS.match(name)}
        either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        numbers = {name.lower(): number for name, number in names.items()}
        pattern = rf"(?i)(?<![\w-])(?:[\w.-]+@)?({either})(?:\.[\w-]+)*(?![\w-])"
        text = re.sub(pattern, lambda name: faults.numbered([numbers[name[1].lower()]]), text)
        return Anonymiser({str(self.target): "$DIR"}).text(_ADDRESS.sub("ADDRESS", text))

    def failed(self, name: str, found: Sequence[Fault], seconds: float, reporter: Reporter) -> Check:
        for fault in found:
            who = f"{self.hosts.nodes[fault.node].name} ({faults.numbered([fault.node])})"
            reporter.say(f"error: {who} {fault.message}. {fault.fix}".strip())
        message = "; ".join(f"{faults.numbered([one.node])} {self.anonymous(one.message)}" for one in found)
        fix = " ".join(dict.fromkeys(self.anonymous(fault.fix) for fault in found)).strip()
        return Check(name=name, status="failed", seconds=seconds, message=message[:_MESSAGE_LENGTH], fix=fix)


def certify(
    hosts: Hosts,
    target: Path,
    prefix: Path,
    lock: Lock,
    *,
    reporter: Reporter,
    logs: Path,
    only: Sequence[str] = (),
    scripts: Sequence[Path] = (),
    time_limit: int | None = None,
) -> Certificate:
    """The first check that fails ends the run: the later ones would only wait for the same node."""
    started = time.monotonic()
    checks: list[Check] = []
    local: Certificate | None = None
    flags = [f"--only={name}" for name in only if name not in ACROSS_NODES]
    if only and scripts and not flags:
        flags = ["--only=lock"]  # a script runs whenever it is asked for
    wanted = [name for name in ACROSS_NODES if not only or name in (*only, "nodes")]
    with connect(hosts, time_limit or _ANSWER_SECONDS) as agents:
        run = _Run(agents, target, prefix, lock, time_limit)
        run.job = [name for name in NODE_JOB if name in (*wanted, "node-collectives")]
        if set(wanted) - {"nodes", "node-lock"}:  # every job needs the network
            wanted = [name for name in ACROSS_NODES if name in (*wanted, "node-network")]
        methods: dict[str, Callable[[], Details]] = {"nodes": run.nodes, "node-network": run.network}
        methods |= {"node-lock": run.files, "node-transport": run.transport, "node-speed": run.speed}
        try:
            for name in wanted:
                with reporter.step(f"Check {name}") as step:
                    details = methods[name]() if name in methods else run.in_job(name)
                seconds = round(time.monotonic() - step.started, 2)
                hidden = Anonymiser({str(target): "$DIR"}).details(details)
                checks.append(Check(name=name, status="passed", seconds=seconds, details=hidden))
            if run.launched:
                run.save_job_logs(logs)
                run.launched = False
            if flags or not only:
                name = "first-node"
                with reporter.step(f"Run the checks of one machine on {hosts.nodes[0].name}") as step:
                    local = run.one_machine([*flags, *(f"--check={one.absolute()}" for one in scripts)], logs)
        except NodesFailed as stop:
            checks.append(run.failed(name, stop.faults, round(time.monotonic() - step.started, 2), reporter))
            if run.launched:
                run.save_job_logs(logs)
    draft = (local or _no_checks(lock, run.facts)).model_copy(
        update={
            "scope": "selection" if only else "full",
            "seconds": round(time.monotonic() - started, 1),
            "nodes": Nodes(count=len(hosts.nodes), ranks=sum(run.ranks), via=hosts.via),
            "checks": (*(local.checks if local else ()), *checks),
        }
    )
    return draft.model_copy(update={"level": grade(draft)})


def _no_checks(lock: Lock, facts: Sequence[NodeFacts]) -> Certificate:
    return Certificate(
        schema=SCHEMA,
        level="failed",
        check_set=CHECK_SET,
        scope="full",
        subject=Subject(kind="environment"),
        lock_digest=lock.digest,
        stack=lock.stack,
        date=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        seconds=0,
        envbuilder=__version__,
        host=facts[0].machine if facts else host.describe(host.hardware()),
        tested_gpus=(),
        targets=lock.stack.gpus,
        world_size=0,
        versions={},
        checks=(),
    )
