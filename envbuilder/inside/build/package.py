"""Build any source package against the installed torch, with pip."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_WRAPPER = """\
#!{python} -S
import os, sys
words = [{swaps!r}.get(word, word) for word in sys.argv[1:] if not word.startswith("-Wl,-rpath,{prefix}")]
os.execv({compiler!r}, [{compiler!r}, *({linking!r} if "-shared" in words else []), *words])
"""


def wrap_compilers(
    scratch: Path, linking: Sequence[str] = (), swaps: Mapping[str, str] | None = None
) -> None:
    """The wheel is cached, so it must not search this prefix. Python's own search path serves it anywhere."""
    specs = scratch / "specs"
    specs.write_bytes(subprocess.check_output([os.environ["CXX"], "-dumpspecs"]))
    values = {"python": sys.executable, "prefix": sys.prefix, "linking": [f"-specs={specs}", *linking]}
    for variable in ("CC", "CXX"):
        wrapper = scratch / Path(os.environ[variable]).name
        wrapper.write_text(_WRAPPER.format(compiler=os.environ[variable], swaps=dict(swaps or {}), **values))
        wrapper.chmod(0o755)
        os.environ[variable] = str(wrapper)


def set_variables(job: Mapping[str, Any]) -> None:
    gpus, jobs = ";".join(job["gpus"]), str(job["jobs"])
    os.environ.update(
        TORCH_CUDA_ARCH_LIST=gpus,
        MAX_JOBS=jobs,
        NVCC_THREADS="1",
        FORCE_CUDA="1",  # by convention: build the kernels even where no GPU is seen
        CUDA_VISIBLE_DEVICES="",  # the wheel is cached, so it must not depend on the builder's GPU
    )
    for name, value in job["variables"].items():
        os.environ[name] = value.format(gpus=gpus, sms=gpus.replace(".", ""), jobs=jobs)


def main(job: str, source: str, out: str) -> int:
    set_variables(json.loads(Path(job).read_bytes()))
    with tempfile.TemporaryDirectory() as scratch:
        if os.path.exists(os.environ["CXX"]):
            wrap_compilers(Path(scratch))
        options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
        return subprocess.call(
            [sys.executable, "-m", "pip", "--isolated", "wheel", *options, "-w", out, source]
        )
