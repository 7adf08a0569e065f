"""Try `diagnose`'s pip lines on real clashes.

    python benchmarks/cures.py FOLDER [--failures 30] [--seed 0] [--elsewhere]

An environment of one month trains cures_program.py. One library then moves to its release of another month, as
`pip install NAME==VERSION` would move it. Where the program now fails, the printed line is run with pip, and the
program again, up to three times. FOLDER takes torch, the environments and every log. With --elsewhere, the log
is read as on another machine, which does not have the environment.
"""

import argparse
import itertools
import os
import random
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from envbuilder.diagnose import explain

PROGRAM = Path(__file__).with_name("cures_program.py").absolute()
TORCH = "torch==2.6.0"
MONTHS = ("2023-10", "2024-02", "2024-07", "2024-12", "2025-04", "2025-09", "2026-03")
LIBRARIES = ("transformers", "accelerate", "peft", "trl", "datasets", "diffusers", "huggingface-hub")
ROUNDS = 3


def uv(*words: str | Path) -> str:
    return subprocess.run([find_uv_bin(), *words], check=True, capture_output=True, text=True).stdout


class Bench:
    """One environment, which takes its torch from another so that it changes in seconds."""

    def __init__(self, folder: Path, seed: int, elsewhere: bool) -> None:
        self.root = "/elsewhere/" if elsewhere else "/"
        base, self.home = folder / "torch", folder / f"seed-{seed}"
        self.python, self.left_out = self.home / "env/bin/python", self.home / "left-out.txt"
        uv("venv", "--allow-existing", "-p", sys.executable, base)
        uv("pip", "install", "-p", base, TORCH, "pip", "setuptools<70")
        uv("pip", "uninstall", "-p", base, "fsspec")  # each month has its own
        uv("venv", "--clear", "-p", sys.executable, self.home / "env")
        (site,), (shared,) = (one.glob("lib/*/site-packages") for one in (self.home / "env", base))
        (site / "torch.pth").write_text(str(shared))
        self.left_out.write_text("torch\ntyping-extensions\n")

    @cache  # noqa: B019
    def pins(self, month: str) -> dict[str, str]:
        wanted = self.home / "wanted.txt"
        wanted.write_text("\n".join([*LIBRARIES, "rich"]))
        options = ["--exclude-newer", f"{month}-15", "--excludes", self.left_out, "-p", self.python]
        lines = uv("pip", "compile", "--no-header", "--no-annotate", *options, wanted).split()
        return {line.partition("==")[0]: line for line in lines}

    def install(self, month: str, *moved: str) -> None:
        (self.home / "pins.txt").write_text("\n".join(self.pins(month).values()))
        uv("pip", "sync", "-p", self.python, self.home / "pins.txt")
        if moved:
            uv("pip", "install", "-p", self.python, "--excludes", self.left_out, *moved)

    def train(self, month: str) -> str | None:
        """The log, if it fails."""
        work = self.home / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        settings = {"HF_HOME": str(work), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "HOME": str(work)}
        done = subprocess.run(
            [self.python, PROGRAM, month], cwd=work, env=settings, capture_output=True, text=True, check=False
        )
        return done.stderr.replace('File "/', f'File "{self.root}') if done.returncode else None

    def run(self, line: str) -> None:
        shell = f'pip() {{ {shlex.quote(str(self.python))} -m pip "$@"; }}; {line} --no-compile'
        subprocess.run(["bash", "-c", shell], capture_output=True, check=False)

    def cure(self, month: str, log: str, name: str) -> tuple[list[str], list[str]]:
        """The lines that were run, and the error after each. The last error is empty if the program trains."""
        lines: list[str] = []
        errors: list[str] = []
        while log and len(lines) < ROUNDS:
            (self.home / f"{name}.{len(lines)}.log").write_text(log)
            if not (line := explain(log).pip) or line in lines:
                break
            lines.append(line)
            self.run(line)
            log = self.train(month) or ""
            errors.append(log and explain(log).evidence)
        return lines, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--failures", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elsewhere", action="store_true")
    arguments = parser.parse_args()
    bench, tally = Bench(arguments.folder.absolute(), arguments.seed, arguments.elsewhere), Counter[str]()
    trials = list(itertools.product(itertools.permutations(MONTHS, 2), LIBRARIES))
    random.Random(arguments.seed).shuffle(trials)
    sound = set()
    for (month, other), library in trials:
        if tally["failures"] == arguments.failures:
            break
        if month not in sound:
            bench.install(month)
            if log := bench.train(month):
                sys.exit(f"The environment of {month} does not train as it is:\n{log}")
            sound.add(month)
        moved = bench.pins(other)[library]
        bench.install(month, moved)
        if not (log := bench.train(month)):
            continue
        first = explain(log)
        lines, errors = bench.cure(month, log, f"{month}-{moved}")
        outcome = f"trains after {len(lines)}" if errors[-1:] == [""] else "does not train"
        tally.update(["failures", f"blame {first.blame}", outcome])
        tally["first error gone"] += bool(errors) and errors[0] != first.evidence
        print(month, moved, first.blame, outcome, lines, flush=True)
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    os.environ.setdefault("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    main()
