"""Runs on each node, and answers calls: a line of JSON on stdin, and one on stdout.

It ends, with all that it started, when stdin closes or the calls stop. So a node that is cut off cleans up too.
"""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envbuilder import __version__, host
from envbuilder.certificate.model import Machine
from envbuilder.certify import targets
from envbuilder.certify.nodes import network
from envbuilder.inside import layout
from envbuilder.lock.file import read_lock
from envbuilder.support import process
from envbuilder.support.errors import EnvbuilderError
from envbuilder.support.paths import PACKAGE
from envbuilder.support.record import Record

REPLY = "@envbuilder-node "  # a shell's start-up files may print too
_FILE_CHARACTERS = 1 << 20
# torchrun's own entry point. It starts no rank until every node is there, so the mark tells which one is late.
_TORCHRUN = "import sys, torch.distributed.run as run; open(sys.argv.pop(1), 'w').close(); run.main()"


class NodeFacts(Record):
    envbuilder: str
    hostname: str
    machine: Machine
    lock_digest: str | None  # None when it has no environment there
    addresses: dict[str, str]  # by interface
    interface: str | None  # that the job will use. None when the setting matches none.
    port: int
    token: str
    job_port: int
    infiniband: bool
    infiniband_fix: str

    @property
    def setting(self) -> str:
        return "NCCL_SOCKET_IFNAME" if self.machine.gpu_present else "GLOO_SOCKET_IFNAME"


class Agent:
    def __init__(self, scratch: Path, jobs: contextlib.ExitStack) -> None:
        self.scratch, self.jobs = scratch, jobs
        self.patience = 120.0

    def describe(self, prefix: str, cwd: str, variables: Mapping[str, str], patience: float) -> object:
        self.prefix, self.patience = Path(prefix), patience
        os.environ.update(variables)
        with contextlib.suppress(OSError):
            os.chdir(cwd)
        machine, addresses, token = host.describe(host.hardware()), network.interfaces(), os.urandom(8).hex()
        if machine.gpu_present:
            interface = network.nccl_interface(list(addresses), os.environ.get("NCCL_SOCKET_IFNAME", ""))
        else:
            interface = network.gloo_interface(addresses, os.environ.get("GLOO_SOCKET_IFNAME", ""))
        lock_file = self.prefix / layout.LOCK
        return NodeFacts(
            envbuilder=__version__,
            hostname=socket.gethostname(),
            machine=machine,
            lock_digest=read_lock(lock_file).digest if lock_file.is_file() else None,
            addresses=addresses,
            interface=interface,
            port=network.listen(token),
            token=token,
            job_port=network.free_port(),
            infiniband=network.has_infiniband(),
            infiniband_fix=network.infiniband_fix(),
        ).model_dump(mode="json")

    def reach(self, peers: Sequence[tuple[str, int, str]]) -> object:
        return network.reach(peers)

    def _fresh_folder(self) -> Path:
        self.jobs.close()
        self.folder = Path(tempfile.mkdtemp(dir=self.scratch))
        return self.folder

    def _start(self, command: process.Command, env: Mapping[str, str] | None = None) -> None:
        output = self.jobs.enter_context((self.folder / "output.log").open("w"))
        self.job: subprocess.Popen[str] = self.jobs.enter_context(
            process.started(command, env, output=output)
        )

    def certify(self, arguments: Sequence[str]) -> None:
        """The checks of one machine."""
        self._start([*process.own_command(), "certify", *arguments, "--out", self._fresh_folder()])

    def torchrun(self, options: Sequence[str], plan: Mapping[str, object]) -> None:
        folder = self._fresh_folder()
        (folder / "plan").write_text(json.dumps(plan))
        program = [str(PACKAGE / "inside/__main__.py"), "checks.across_nodes", str(folder)]
        launch = targets.environment(self.prefix, read_lock(self.prefix / layout.LOCK)).python(
            ["-c", _TORCHRUN, str(folder / "ready"), *options, *program],
            folders=(),
            variables={
                "TMPDIR": str(folder),
                "PYTHONOPTIMIZE": "",
                "PYTHONINSPECT": "",
                "PYTHONSAFEPATH": "1",
            },
        )
        self._start(launch.command, launch.env)

    def poll(self) -> object:
        """The job's exit status, if it has ended, and what it has written as JSON."""
        status = self.job.poll()
        results = [json.loads(path.read_bytes()) for path in self.folder.glob("*.json")]
        return {"status": status, "ready": (self.folder / "ready").exists(), "results": results}

    def logs(self) -> object:
        return {
            path.name: path.read_text("utf-8", "replace")[-_FILE_CHARACTERS:]
            for path in (*sorted(self.folder.glob("*.log")), *self.folder.glob("logs/checks/*.log"))
        }

    def wait(self) -> None:
        """Keeps it from giving up while another node works."""


def serve() -> None:
    calls: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        with open(0, "rb", closefd=False) as stdin:  # sys.stdin, held by a thread, would abort the exit
            for line in stdin:
                calls.put(line)
        calls.put(b"")

    threading.Thread(target=read, daemon=True).start()
    scratch = tempfile.TemporaryDirectory(prefix="envbuilder-node-", ignore_cleanup_errors=True)
    with scratch as folder, contextlib.ExitStack() as jobs, contextlib.suppress(queue.Empty):
        agent = Agent(Path(folder), jobs)
        while line := calls.get(timeout=agent.patience):
            call: dict[str, Any] = json.loads(line)
            try:
                reply = {"value": getattr(agent, call.pop("call"))(**call)}
            except (EnvbuilderError, OSError) as error:
                reply = {"error": str(error)}
            sys.stdout.write(f"\n{REPLY}{json.dumps(reply)}\n")
            sys.stdout.flush()
