"""What a second environment costs, and how fast it starts: `second_environment.py MADE_FOLDER SCRATCH`."""

import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from envbuilder.inside import manifest

RUNS = 3


def timed(*command: str | Path) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    started, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def report(what: str, runs: list[tuple[float, float]]) -> None:
    clock, cpu = map(statistics.median, zip(*runs, strict=True))
    print(f"{what}: {clock:.1f} s, {cpu:.1f} s of CPU")


def main(made: Path, scratch: Path) -> None:
    make = [sys.executable, "-m", "envbuilder", "make", "--lock", made / "conda-lock.yml", "--build-only"]
    report("make", [timed(*make, "--out", scratch / str(number)) for number in range(RUNS)])
    prefix = (scratch / "0/env").resolve()
    entries = list(manifest.walk(prefix, everything=True))
    own = sum(
        status.st_blocks for name, status in entries if status.st_nlink == 1 or (prefix / name).is_dir()
    )
    print(
        f"disk: {own * 512 / 1e9:.2f} GB, {own / sum(status.st_blocks for _, status in entries):.1%} of the whole"
    )
    start = [prefix / "bin/python", "-c", "import torch"]
    report("import torch, writing no bytecode", [timed(start[0], "-B", *start[1:]) for _ in range(RUNS)])
    timed(*start)
    report("import torch, after a run that could write it", [timed(*start) for _ in range(RUNS)])
    for number in range(RUNS):
        shutil.rmtree(scratch / str(number))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
