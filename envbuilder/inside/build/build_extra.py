"""Build a user's source package against the installed torch: `python -m recipe.build_extra SOURCE OUT GPUS JOBS`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_WRAPPER = """\
#!{python} -S
import os, sys
words = [word for word in sys.argv[1:] if not word.startswith("-Wl,-rpath,{prefix}")]
os.execv({compiler!r}, [{compiler!r}, *(["-specs={specs}"] if "-shared" in words else []), *words])
"""


def _without_own_prefix(scratch: Path) -> None:
    """The wheel is cached, so it must not search this prefix. Python's own search path serves it anywhere."""
    specs = scratch / "specs"
    specs.write_bytes(subprocess.check_output([os.environ["CXX"], "-dumpspecs"]))
    for variable in ("CC", "CXX"):
        wrapper = scratch / Path(os.environ[variable]).name
        values = {
            "python": sys.executable,
            "prefix": sys.prefix,
            "compiler": os.environ[variable],
            "specs": specs,
        }
        wrapper.write_text(_WRAPPER.format(**values))
        wrapper.chmod(0o755)
        os.environ[variable] = str(wrapper)


def main(source: str, out: str, gpus: str, jobs: str) -> int:
    os.environ.update(
        TORCH_CUDA_ARCH_LIST=gpus,
        MAX_JOBS=jobs,
        NVCC_THREADS="1",
        FORCE_CUDA="1",  # by convention: build the kernels even where no GPU is seen
        CUDA_VISIBLE_DEVICES="",
        FLASH_ATTENTION_FORCE_BUILD="TRUE",  # or its setup.py downloads a wheel that no lock covers
        FLASH_ATTN_CUDA_ARCHS=gpus.replace(".", ""),
    )
    with tempfile.TemporaryDirectory() as scratch:
        if os.path.exists(os.environ["CXX"]):
            _without_own_prefix(Path(scratch))
        options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
        return subprocess.call(
            [sys.executable, "-m", "pip", "--isolated", "wheel", *options, "-w", out, source]
        )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
