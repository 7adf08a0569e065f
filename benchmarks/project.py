"""Time living in examples/trainer, with warm caches: adding a small package, a make with nothing to do, and `run`.

python benchmarks/project.py SCRATCH_FOLDER
"""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/trainer"


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(project: Path, *arguments: str) -> tuple[float, float]:
    wall, cpu = time.monotonic(), cpu_seconds()
    subprocess.run(
        [sys.executable, "-m", "envbuilder", *arguments], cwd=project, check=True, capture_output=True
    )
    return time.monotonic() - wall, cpu_seconds() - cpu


def report(title: str, runs: list[tuple[float, float]]) -> None:
    wall, cpu = map(statistics.median, zip(*runs, strict=True))
    print(f"{title}: {wall:.2f} s, {cpu:.2f} CPU s (median of {len(runs)})", flush=True)


def main(scratch: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        project = Path(shutil.copytree(EXAMPLE, Path(folder, "trainer")))
        make = ("make", ".", "--build-only")
        timed(project, *make)
        report("add", [timed(project, *make, "--with", name) for name in ("tabulate", "colorama", "toml")])
        report("nothing to do", [timed(project, *make) for _ in range(5)])
        report("run", [timed(project, "run", "--", "true") for _ in range(5)])


if __name__ == "__main__":
    main(sys.argv[1])
