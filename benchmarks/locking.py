"""Time `envbuilder lock` beside `uv pip compile` on the same projects, each from an empty cache and again.

    python benchmarks/locking.py 'path/requirements.txt' 'path/pyproject.toml --extra train' ...

uv is given the packages that envbuilder adds (torch, DeepSpeed and bitsandbytes) and the Python that it chose, and
nothing else: no dates, no limits and no conda layer. A project that either refuses is left out of the medians.
"""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uv import find_uv_bin

from envbuilder.inside.arch import MACHINE
from envbuilder.inside.install import uv_variables
from envbuilder.lock.file import read_lock
from envbuilder.sources.mirrors import find_sources


def seconds(command, env):
    started = time.monotonic()
    done = subprocess.run(command, env=env, capture_output=True)
    return time.monotonic() - started if done.returncode == 0 else None


def measure(words, scratch):
    """Seconds for envbuilder and for uv: cold, then warm."""
    sources, stack = find_sources(), scratch / "stack.txt"
    stack.write_text("torch\ndeepspeed\nbitsandbytes\n")
    for state in ("cold", "warm"):
        lock = [sys.executable, "-m", "envbuilder", "lock", "-r", *words, "--out", scratch / state]
        ours = seconds(lock, {**os.environ, "ENVBUILDER_CACHE_DIR": str(scratch / "cache")})
        if ours is None:
            return
        python = read_lock(scratch / state / "conda-lock.yml").stack.python
        solve = [find_uv_bin(), "pip", "compile", "--no-config", stack, *words, "--python", sys.executable]
        solve += ["--python-version", python, "--python-platform", f"{MACHINE}-manylinux_2_28"]
        yield (
            state,
            ours,
            seconds(solve, {**sources.environment, **uv_variables(scratch / "uv", sources.pypi)}),
        )


def main(projects):
    ratios = {"cold": [], "warm": []}
    for project in projects:
        with tempfile.TemporaryDirectory() as scratch:
            for state, ours, alone in measure(shlex.split(project), Path(scratch)):
                print(
                    f"{project}, {state}: {ours:.1f} s, uv " + (f"{alone:.1f} s" if alone else "fails"),
                    flush=True,
                )
                ratios[state] += [ours / alone] if alone else []
    for state, found in ratios.items():
        if found:
            print(
                f"{state}: median {statistics.median(found):.2f} times uv's time, over {len(found)} projects"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
