"""Time `matrix list` and `matrix report` on 1,000 rows, as whole commands: python -m benchmarks.fleet"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from envbuilder.matrix import Stack, load_matrix
from tests.support.certificates import H100, certificate, save

ROWS, RUNS = 1000, 5


def cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(title: str, folder: Path, *arguments: str) -> str:
    command, wall, cpu = [sys.executable, "-m", "envbuilder", "matrix", *arguments], [], []
    for _ in range(RUNS):
        started, used = time.perf_counter(), cpu_seconds()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        wall.append(time.perf_counter() - started)
        cpu.append(cpu_seconds() - used)
    print(
        f"{title:<8} {statistics.median(wall):.2f} s, {statistics.median(cpu):.2f} s of CPU (median of {RUNS})"
    )
    return done.stdout


def sample(row: dict[str, object], number: int) -> dict[str, object]:
    """A made-up result, in which each check carries the details of a shipped one, where there is one."""
    stack = Stack(
        **{name: row[name] for name in Stack.model_fields} | {"id": str(row["id"]).rpartition("-")[0]}
    )
    document = certificate(stack, gpu=H100, failing=None if number % 10 else "zero3")
    for check in document["checks"]:
        check["details"] = DETAILS.get(check["name"], {})
    return document


DETAILS = {
    check["name"]: check["details"]
    for path in sorted(load_matrix().folder.glob("results/*/*.json"))[:1]
    for check in json.loads(path.read_text())["checks"]
}


def main() -> None:
    stacks = [stack for stack in load_matrix().rows() if stack.torch_source == "pypi"][:20]
    fields = {"torch", "cuda", "python", "deepspeed", "bitsandbytes", "torch_source"}
    team = {
        "include": [stack.model_dump(include=fields) for stack in stacks],
        "extras": {f"set{number}": [f"package{number}"] for number in range(ROWS // len(stacks))},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save(folder / "team.yml", team)
        plan = measure("list", folder, "list", "--matrix", "team.yml", "--json")
        (folder / "plan.json").write_text(plan)
        for number, row in enumerate(json.loads(plan)):
            save(folder / "results" / row["id"] / "certify/make.json", sample(row, number))
        measure("report", folder, "report", "results", "--plan", "plan.json")
        size = sum(path.stat().st_size for path in folder.glob("results/*/*/*"))
        print(json.loads((folder / "report/report.json").read_text())["counts"], f"from {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
