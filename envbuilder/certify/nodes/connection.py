"""Call the agents on all nodes at once, and notice a node that dies or stops answering."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from subprocess import Popen, TimeoutExpired
from typing import Any

from envbuilder.certify.nodes.agent import REPLY
from envbuilder.certify.nodes.faults import Fault, require_none
from envbuilder.certify.nodes.hosts import Hosts
from envbuilder.support import process

_LEAVE_SECONDS = 10
_NOT_FOUND = (2, 126, 127)  # from slurmstepd, and from env


class _Connection:
    def __init__(self, child: "Popen[str]") -> None:
        self.child, self.said = child, list[str]()
        self.replies: queue.Queue[dict[str, Any] | None] = queue.Queue()
        threading.Thread(target=self._read_replies, daemon=True).start()
        self.listener = threading.Thread(target=self.said.extend, args=(child.stderr,), daemon=True)
        self.listener.start()

    def _read_replies(self) -> None:
        with contextlib.suppress(ValueError):  # a reply that was cut short
            for line in self.child.stdout or ():
                if line.startswith(REPLY):
                    self.replies.put(json.loads(line.removeprefix(REPLY)))
        self.replies.put(None)

    def send(self, call: Mapping[str, object]) -> None:
        assert self.child.stdin
        with contextlib.suppress(OSError):  # its missing reply says so
            self.child.stdin.write(json.dumps(call) + "\n")
            self.child.stdin.flush()


class Agents:
    def __init__(self, hosts: Hosts, children: Sequence["Popen[str]"], seconds: float) -> None:
        self.hosts, self.seconds = hosts, seconds
        self.connections = [_Connection(child) for child in children]
        self.lost: set[int] = set()

    def call(self, calls: Sequence[Mapping[str, object]], *, lenient: bool = False) -> list[Any]:
        """One call for each node. With `lenient`, a node that is lost gives None."""
        deadline = time.monotonic() + self.seconds
        for connection, call in zip(self.connections, calls, strict=True):
            connection.send(call)
        values = [None if n in self.lost else self._reply(n, deadline) for n in range(len(calls))]
        faults = [value for value in values if isinstance(value, Fault)]
        self.lost.update(fault.node for fault in faults)
        require_none(() if lenient else faults)
        return [None if isinstance(value, Fault) else value for value in values]

    def call_all(self, name: str, *, lenient: bool = False, **arguments: object) -> list[Any]:
        return self.call([{"call": name, **arguments}] * len(self.connections), lenient=lenient)

    def _reply(self, number: int, deadline: float) -> Any:
        connection, hosts = self.connections[number], self.hosts
        try:
            reply = connection.replies.get(timeout=max(0.05, deadline - time.monotonic()))
        except queue.Empty:
            fix = f"If it is only slow, raise --time-limit. Otherwise restart it, or {hosts.leave_out}."
            return Fault(
                number, f"gave no answer in {self.seconds:g} s: it is down, cut off or very slow", fix
            )
        if reply is not None:
            return reply["value"] if "value" in reply else Fault(number, f"has an error: {reply['error']}")
        connection.listener.join(2)
        with contextlib.suppress(TimeoutExpired):
            connection.child.wait(2)
        said = " ".join(" ".join(connection.said[-3:]).split())[:400] or "the connection closed"
        if connection.child.returncode in _NOT_FOUND:
            fix = "envbuilder must be at the same path on every node. A pack brings its own."
            return Fault(number, f"cannot start envbuilder: {said}", fix)
        works = "`ssh NODE true` works with no password" if hosts.via == "ssh" else "its slurmd runs"
        return Fault(
            number, f"is dead, or refuses {hosts.via}: {said}", f"See that {works}, or {hosts.leave_out}."
        )

    def close(self) -> None:
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.child.stdin.close()  # type: ignore[union-attr]
        deadline = time.monotonic() + _LEAVE_SECONDS
        for number, connection in enumerate(self.connections):
            with contextlib.suppress(TimeoutExpired):
                connection.child.wait(0 if number in self.lost else max(0, deadline - time.monotonic()))


@contextlib.contextmanager
def connect(hosts: Hosts, seconds: float) -> Iterator[Agents]:
    with contextlib.ExitStack() as running:
        commands = [hosts.command(node, [*process.own_command(), "node"]) for node in hosts.nodes]
        children = [running.enter_context(process.started(command, hosts.env)) for command in commands]
        yield running.enter_context(contextlib.closing(Agents(hosts, children, seconds)))
