"""A real one-node Slurm in a network namespace of its own, so that its jobs can reach nothing."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=5 RealMemory=64000
PartitionName=work Nodes=node Default=YES State=UP
"""


def missing():
    tools = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
    if absent := [tool for tool in tools if not shutil.which(tool, path=PATH)]:
        return f"{absent[0]} is not installed: run .ci/fleet"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "a network namespace needs root"
    return None


class Cluster:
    """`bin` holds Slurm's clients, which enter the namespace to reach the controller."""

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for the socket's sake
        self.home.chmod(0o755)
        self.bin, self._daemons = self.home / "bin", []
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _daemon(self, *command):
        with (self.home / "daemons.log").open("a") as log:
            env = {"PATH": PATH, "SLURM_CONF": str(self.home / "slurm.conf")}
            self._daemons.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=self.home))

    def _start(self):
        home = self.home
        for name in ("bin", "state", "spool"):
            (home / name).mkdir()
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname().split(".")[0]))
        (home / "munge.key").write_bytes(os.urandom(64))
        (home / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        # getaddrinfo gives no IPv4 address, not even loopback's, unless the host has a second one.
        network = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        munged = ["munged", "--foreground", f"--socket={home}/munge.socket", *files]
        self._daemon("unshare", "--net", "sh", "-c", network, "sh", *munged)
        self.until((home / "munge.socket").exists)
        enter = ["nsenter", f"--net=/proc/{self._daemons[0].pid}/ns/net"]
        for name in ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo"):
            real = shutil.which(name, path=PATH)
            script = f'#!/bin/sh\nSLURM_CONF={home}/slurm.conf exec {" ".join(enter)} {real} "$@"\n'
            (self.bin / name).write_text(script)
            (self.bin / name).chmod(0o755)
        self._daemon(*enter, "slurmctld", "-D")
        self._daemon(*enter, "slurmd", "-D", "-N", "node")
        self.until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle")

    def run(self, name, *arguments):
        return subprocess.run([self.bin / name, *arguments], capture_output=True, text=True).stdout.strip()

    def until(self, ready, seconds=120):
        deadline = time.monotonic() + seconds
        while not ready():
            alive = all(daemon.poll() is None for daemon in self._daemons)
            assert alive, (self.home / "daemons.log").read_text()
            assert time.monotonic() < deadline, (self.home / "daemons.log").read_text()
            time.sleep(0.3)

    def __exit__(self, *_):
        try:
            if len(self._daemons) == 3 and all(daemon.poll() is None for daemon in self._daemons):
                self.run("scancel", "--partition=work")
                self.until(lambda: not self.run("squeue", "--noheader"), 30)
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                try:
                    daemon.wait(10)
                except subprocess.TimeoutExpired:
                    daemon.kill()
            shutil.rmtree(self.home)
