"""Build any source package against the installed torch, with pip."""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import events

_INSIDE = Path(__file__).parents[1]
_CXX_SECONDS = 30  # for a file that parses torch's headers


def wrap_compilers(
    scratch: Path, linking: Sequence[str] = (), swaps: Mapping[str, str] | None = None, **more: object
) -> None:
    """The wheel is cached, so it must not search this prefix. Python's own search path serves it anywhere."""
    specs = scratch / "specs"
    specs.write_bytes(subprocess.check_output([os.environ["CXX"], "-dumpspecs"]))
    script = f"#!{sys.executable} -S\n" + Path(__file__).with_name("launcher.py").read_text("utf-8")
    settings = {"rpath": f"-Wl,-rpath,{sys.prefix}", "linking": [f"-specs={specs}", *linking]}
    for variable, real in (("CC", "CC"), ("CXX", "CXX"), ("PYTORCH_NVCC", "CUDACXX")):
        own = {"compiler": os.environ[real], "nvcc": real == "CUDACXX", "swaps": dict(swaps or {})}
        wrapper = scratch / Path(os.environ[real]).name
        wrapper.write_text(
            f"{script}\nlaunch({ {'tally': '', 'sms': [], **settings, **own, **more}!r})\n", "utf-8"
        )
        wrapper.chmod(0o755)
        os.environ[variable] = str(wrapper)


def set_variables(job: Mapping[str, Any]) -> None:
    gpus, jobs = ";".join(job["gpus"]), str(job["jobs"])
    os.environ.update(
        TORCH_CUDA_ARCH_LIST=gpus,
        MAX_JOBS=jobs,
        CMAKE_BUILD_PARALLEL_LEVEL=jobs,
        NVCC_THREADS="1",
        FORCE_CUDA="1",  # by convention: build the kernels even where no GPU is seen
        CUDA_VISIBLE_DEVICES="",  # the wheel is cached, so it must not depend on the builder's GPU
    )
    for name, value in job["variables"].items():
        os.environ[name] = value.format(gpus=gpus, sms=gpus.replace(".", ""), jobs=jobs)


def targets(job: Mapping[str, Any]) -> list[str]:
    """Code for 8.0 runs on 8.6 and 8.9, so a package that we aim ourselves gets the lowest of each generation."""
    gpus = sorted(job["gpus"], key=float)
    lowest = {gpu.partition(".")[0]: gpu for gpu in reversed(gpus)}
    return [gpu for gpu in gpus if not job["retarget"] or gpu in lowest.values()]


def _use_ccache(objects: Path) -> list[str]:
    """The folder serves one build key, which already covers the compilers and the headers."""
    ccache = Path(sys.prefix, "bin/ccache")
    if not ccache.exists():
        shutil.rmtree(objects, ignore_errors=True)
    objects.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        CCACHE_DIR=str(objects),
        CCACHE_BASEDIR=sys.prefix,  # the source is under it too, so the next attempt's prefix may be elsewhere
        CCACHE_NOHASHDIR="1",
        CCACHE_NODIRECT="1",
        CCACHE_COMPILERCHECK="none",
        CCACHE_SLOPPINESS="time_macros,include_file_mtime,include_file_ctime",
        CCACHE_MAXSIZE="0",
        TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES="1",  # ccache does not know nvcc's options for that
    )
    return [str(ccache)] if ccache.exists() else []


def _sources(project: Path, scratch: Path) -> list[str]:
    """The files of a torch extension. Other builds do not say beforehand."""
    script, found = project / "setup.py", scratch / "described.json"
    if not script.exists() or b"torch" not in script.read_bytes():
        return []
    subprocess.run([sys.executable, _INSIDE, "build.describe", project, found], capture_output=True)
    return list(json.loads(found.read_bytes())["sources"]) if found.exists() else []


def _duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes / 60:.1f} h"


def forecast(job: Mapping[str, Any], sources: Sequence[str], done: int, *, resumable: bool) -> str:
    aimed, jobs = targets(job), min(job["jobs"], len(sources))
    kernels = sum(source.endswith(".cu") for source in sources)
    seconds = kernels * len(aimed) * job["file_seconds"] + (len(sources) - kernels) * _CXX_SECONDS
    seconds *= max(0, 1 - done / len(sources)) / jobs
    text = f"{job['name']} has {len(sources)} files to compile" + (
        f" for {', '.join(aimed)}" if kernels else ""
    )
    text += f", {done} of them done before" if done else ""
    text += f". That takes roughly {_duration(seconds)} and {jobs * job['job_gib']:g} GiB, {jobs} at a time."
    if job["memory"] < job["job_gib"] * (1 << 30):
        text += f" Only {job['memory'] / (1 << 30):.1f} GiB is free, so the compiler may be killed."
    if kernels and len(aimed) > 1:
        text += f" With one --gpu it takes about 1/{len(aimed)} of the time."
    return text + (" If it is stopped, it goes on from there." if resumable else "")


def _finished(tally: Path) -> int:
    return len(set(tally.read_bytes().splitlines())) if tally.exists() else 0


def main(entry: str, source: str, out: str) -> int:
    job = json.loads(Path(entry).read_bytes())
    set_variables(job)
    objects = Path(job["objects"])
    tally, cache = objects / "finished.txt", _use_ccache(objects)
    scratch = Path(job["scratch"])
    if os.path.exists(os.environ["CXX"]):
        sms = [gpu.replace(".", "") for gpu in targets(job)] if job["retarget"] else []
        wrap_compilers(scratch, tally=str(tally), cache=cache, sms=sms)
    if sources := _sources(Path(source), scratch):
        events.emit(note=forecast(job, sources, _finished(tally), resumable=bool(cache)))
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "--isolated", "wheel", *options, "-w", out, source]
    shown = None
    with subprocess.Popen(command) as pip:
        while pip.poll() is None:
            if (done := _finished(tally)) != shown and (done or sources):
                shown = done
                events.emit(
                    progress=f"{done} of {len(sources)} files" if done <= len(sources) else f"{done} files"
                )
            try:
                pip.wait(1)
            except subprocess.TimeoutExpired:
                continue
    if pip.returncode == 0:
        shutil.rmtree(objects)
    return pip.returncode
