"""Hosts of the tests' own: network namespaces with real sshd and real Slurm, which can reach only each other.

`head` is the login node. Every host has `data` (10.8.0.N, which the names resolve to) and `mgmt` (10.9.0.N, which ssh
and Slurm use). Each has its own host name and mounts, over this machine's files.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMES = ("alder", "birch", "cedar")
NUMBERS = {name: number for number, name in enumerate(("head", *NAMES), 1)}
SLURM = """
ClusterName=test
SlurmctldHost=head(10.9.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName=alder,birch,cedar NodeAddr=10.9.0.[2-4] CPUs=4 RealMemory=64000
PartitionName=work Nodes=ALL Default=YES State=UP
"""
SSHD = """
HostKey {home}/key
AuthorizedKeysFile {home}/key.pub
PidFile none
StrictModes no
PasswordAuthentication no
UseDNS no
SetEnv ENVBUILDER_CACHE_DIR={home}/cache
"""
SSH = """
{hosts}
Host *
IdentityFile {home}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {home}/known_hosts
"""


def missing():
    tools = ("sshd", "ssh", "munged", "slurmctld", "slurmd", "srun", "ip", "tc", "unshare", "nsenter")
    if absent := [tool for tool in tools if not shutil.which(tool, path=PATH)]:
        return f"{absent[0]} is not installed: run the scripts in .ci/"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "a network namespace needs root"
    return None


def until(ready, seconds=120):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Nodes:
    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="nodes-"))  # short, for the socket's sake
        self.home.chmod(0o755)
        self.holders, self.daemons = {}, {}
        self.env = {"PATH": PATH, "SLURM_CONF": str(self.home / "slurm.conf")}

    def enter(self, name):
        return ["nsenter", f"--target={self.holders[name].pid}", "--net", "--uts", "--mount", "--wd=."]

    def sh(self, name, script):
        done = subprocess.run(
            [*self.enter(name), "sh", "-ec", script], env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @contextlib.contextmanager
    def changed(self, name, change, undo):
        self.sh(name, change)
        try:
            yield
        finally:
            self.sh(name, undo)

    def start(self, name, program, *arguments):
        command = [*self.enter(name), shutil.which(program, path=PATH), *map(str, arguments)]
        with (self.home / "daemons.log").open("a") as log:
            self.daemons[name, program] = subprocess.Popen(
                command, env=self.env, stdout=log, stderr=log, cwd="/"
            )

    def stop(self, name, program):
        daemon = self.daemons.pop((name, program))
        daemon.kill()
        daemon.wait()

    def start_sshd(self, name, *options):
        self.start(name, "sshd", "-D", "-e", "-f", self.home / "sshd_config", *options)
        until(lambda: self.sh(name, "ss -Hltn sport = 22"))

    def __enter__(self):
        try:
            self._connect()
            self._start_ssh()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _connect(self):
        hosts = "".join(f"10.8.0.{number} {name}\n" for name, number in NUMBERS.items())
        (self.home / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        for name, number in NUMBERS.items():
            script = f"hostname {name}; mount --bind {self.home}/hosts /etc/hosts; ip link set lo up; echo; exec cat"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
            self.holders[name] = subprocess.Popen(
                command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            assert self.holders[name].stdout.readline()
            for network, subnet in (("data", "10.8.0"), ("mgmt", "10.9.0")):
                if name == "head":
                    self.sh(name, f"ip link add {network} type bridge")
                else:
                    port, pid = f"{network}-{name}", self.holders[name].pid
                    pair = f"ip link add {port} type veth peer name {network} netns {pid}"
                    self.sh("head", f"{pair}; ip link set {port} master {network} up")
                self.sh(name, f"ip address add {subnet}.{number}/24 dev {network}; ip link set {network} up")

    def _start_ssh(self):
        home = self.home
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key"], check=True)
        (home / "known_hosts").write_text("* " + (home / "key.pub").read_text())
        (home / "sshd_config").write_text(SSHD.format(home=home))
        hosts = "".join(f"Host {name}\nHostName 10.9.0.{NUMBERS[name]}\n" for name in NAMES)
        (home / "ssh_config").write_text(SSH.format(home=home, hosts=hosts))
        self.sh("head", f"mount --bind {home}/ssh_config /etc/ssh/ssh_config")
        for name in NAMES:
            self.sh(name, "mount -t tmpfs none /run; mkdir /run/sshd")
            self.start_sshd(name)

    def start_slurm(self):
        home = self.home
        (home / "state").mkdir()
        (home / "slurm.conf").write_text(SLURM.format(home=home))
        (home / "munge.key").write_bytes(os.urandom(64))
        (home / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self.start("head", "munged", "--foreground", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists)
        self.start("head", "slurmctld", "-D")
        for name in NAMES:
            self.start(name, "slurmd", "-D")
        self.wait_until_idle()

    def wait_until_idle(self):
        until(lambda: self.sh("head", "sinfo --noheader --format='%D %T' || true") == f"{len(NAMES)} idle")

    def processes(self, *names):
        """What runs on these hosts, besides their daemons: pid to command line."""
        spaces = {os.readlink(f"/proc/{self.holders[name].pid}/ns/net") for name in names or self.holders}
        own, found = {process.pid for process in (*self.holders.values(), *self.daemons.values())}, {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(path.name) not in own and os.readlink(path / "ns/net") in spaces:
                    found[int(path.name)] = (path / "cmdline").read_text().replace("\0", " ")
        return found

    def jobs(self):
        """What envbuilder could have left."""
        words = ("envbuilder", "torch", "srun", "salloc", "ssh -T")
        return [line for line in self.processes().values() if any(word in line for word in words)]

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for process in (*self.daemons.values(), *self.holders.values()):
            with process:
                process.kill()
        shutil.rmtree(self.home)
