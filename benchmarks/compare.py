"""Run envbuilder beside the by-hand recipe and conda-lock, and print the ratios: `python benchmarks/compare.py`.

It needs micromamba on PATH, about 16 GB of disk and an otherwise idle machine.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import by_hand

from envbuilder import host
from envbuilder.lock.file import read_lock

# The command itself, and then its own peak memory, children aside.
MEASURED = """
import atexit, sys
atexit.register(lambda: print(*[line for line in open("/proc/self/status") if "VmHWM" in line], file=sys.stderr))
from envbuilder.cli.main import main
main()
"""
ADAM_STEP = """
import statistics, time, torch
from deepspeed.ops.adam import cpu_adam_op as op
op.create_adam(0, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, False)
tensors, times = [torch.rand(50_000_000) for _ in range(4)], []
for step in range(1, 31):
    started = time.perf_counter()
    op.adam_update(0, step, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, *tensors)
    times.append(time.perf_counter() - started)
print(statistics.median(times))
"""
UNREACHABLE = "http://127.0.0.1:9"


@dataclass(frozen=True)
class Run:
    seconds: float
    said: str

    def step(self, title: str) -> float:
        return float(re.findall(rf"(?m)^done +{title}.*\(([\d.]+) s\)", self.said)[0])

    @property
    def compiled(self) -> bool:
        return bool(re.search(r"(?m)^done +Build .*: compiled", self.said))

    @property
    def megabytes(self) -> float:
        return int(re.findall(r"VmHWM:\s+(\d+)", self.said)[0]) * 1024 / 1e6


def envbuilder(cache: Path, *arguments: str | Path, **variables: str) -> Run:
    environment = {**os.environ, "ENVBUILDER_CACHE_DIR": str(cache), **variables}
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return Run(time.monotonic() - started, done.stdout + done.stderr)


def disk(*folders: Path) -> int:
    """Hard links count once."""
    return int(subprocess.check_output(["du", "-scB1", *folders], text=True).split()[-2])


def adam_step(prefix: Path) -> float:
    return float(subprocess.check_output([prefix / "bin/python", "-c", ADAM_STEP], text=True).split()[-1])


def row(work: str, ours: str, baseline: str = "", ratio: str = "", target: str = "") -> None:
    print(f"| {work} | {ours} | {baseline} | {ratio} | {target} |", flush=True)


def against(work: str, ours: float, theirs: float, target: str) -> None:
    row(work, f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.2f}", target)


def compare(flags: list[str], work: Path) -> None:
    cache, first, second = work / "cache", work / "first", work / "second"
    print(f"{host.cpu_name()}, {host.cores()} cores, {host.memory_bytes() / 2**30:.0f} GiB\n")
    row("Work", "envbuilder", "Baseline", "Ratio", "Target")
    print("|---|---|---|---|---|")
    cold = envbuilder(cache, "make", *flags, "--out", first)
    used = disk(cache, first)
    warm = envbuilder(cache, "make", *flags, "--out", second, "--build-only")
    more = disk(cache, first, second) / used - 1
    compiled = "compiles" if warm.compiled else "no compiling"
    row(
        "Second environment, before checks",
        f"{warm.seconds:.1f} s, {compiled}, {more:.1%} more disk",
        target="10 s, 12%",
    )
    extra = envbuilder(cache, "make", "--out", second, "--with", "six", "--update", "--build-only")
    rebuilt = "ops rebuilt" if extra.compiled else "no op rebuilt"
    row("Changing an extra, before checks", f"{extra.seconds:.1f} s, {rebuilt}", target="no op rebuilt")
    offline = dict.fromkeys(("http_proxy", "https_proxy"), UNREACHABLE)
    again = [envbuilder(cache, "make", *flags, "--out", first, **offline).seconds for _ in range(6)]
    row("`make` again, offline", f"{statistics.median(again[1:]):.2f} s", target="1 s")
    row("The same, just after a sibling was linked", f"{again[0]:.2f} s")
    for arguments in (["--help"], ["check", *flags], ["list"]):
        median = statistics.median(envbuilder(cache, *arguments).seconds for _ in range(9))
        row(f"`{arguments[0]}`", f"{median:.2f} s", target="0.4 s")
    row(
        "envbuilder's own process, peak",
        f"{max(run.megabytes for run in (cold, warm, extra)):.0f} MB",
        target="300 MB",
    )
    lock = read_lock(first / "conda-lock.yml")
    locking = envbuilder(work / "lock-cache", "lock", *flags, "--no-pins", "--out", work / "lock")
    against(
        "`lock --no-pins`, cold, against conda-lock", locking.seconds, by_hand.conda_lock(lock, work), "0.25"
    )
    hand = by_hand.build(lock, work)
    against("Op build, cold, against the stock build", cold.step("Build deepspeed"), hand["ops"], "0.35")
    against("Whole `make`, cold, against by hand", cold.seconds, sum(hand.values()), "0.5")
    portable, native = adam_step(first / "env"), adam_step(work / "hand")
    row(
        "CPUAdam step, portable against native",
        f"{portable * 1e3:.0f} ms",
        f"{native * 1e3:.0f} ms",
        f"{portable / native:.2f}",
    )
    print("\nBy hand:", ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in hand.items()))
    for name, run in (("Cold", cold), ("Second", warm), ("Lock", locking)):
        print(f"\n{name}:", *re.findall(r"(?m)^done .*", run.said), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="2.4")
    parser.add_argument("--cuda", default="12.4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="envbuilder-benchmark-") as scratch:
        compare(["--torch", options.torch, "--cuda", options.cuda, "--torch-source", "pypi"], Path(scratch))
