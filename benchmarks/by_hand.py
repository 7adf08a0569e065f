"""The baselines: the same stack built with micromamba, uv and DeepSpeed's stock build, and locked by conda-lock."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import uv

from envbuilder.inside.activation import activated
from envbuilder.inside.cuda_home import assemble
from envbuilder.lock import sdists
from envbuilder.lock.model import Lock
from envbuilder.matrix import load_matrix
from envbuilder.sources.download import download
from envbuilder.sources.mirrors import find_sources

FIRST_STEP = """
import deepspeed, torch
model = torch.nn.Linear(8, 8)
config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
engine.backward(engine(torch.randn(2, 8).to(engine.device)).square().mean())
engine.step()
"""
BUILD_VARIABLES = {
    "DS_BUILD_FUSED_ADAM": "1",
    "DS_BUILD_CPU_ADAM": "1",
    "DS_BUILD_AIO": "1",
    "DS_ACCELERATOR": "cuda",
}


def timed(
    command: list[str | Path], log: Path, env: dict[str, str] | None = None, cwd: Path | None = None
) -> float:
    started = time.monotonic()
    with log.open("a") as file:
        subprocess.run(command, stdout=file, stderr=file, env=env, cwd=cwd, check=True)
    seconds = time.monotonic() - started
    print(f"{Path(command[0]).name} {command[1]}: {seconds:.1f} s", file=sys.stderr)
    return seconds


def wheel_specs(lock: Lock) -> list[str]:
    versions = {package.name: package.version for package in lock.python}
    return [f"{name}=={versions[name]}" for name in ("torch", "triton", "bitsandbytes", "numpy")]


def build(lock: Lock, work: Path) -> dict[str, float]:
    """Seconds for each stage, from empty caches to the first training step. The result is in work/hand."""
    prefix, log, python = work / "hand", work / "hand.log", work / "hand/bin/python"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    clean |= {"UV_CACHE_DIR": str(work / "hand-uv"), "TORCH_EXTENSIONS_DIR": str(work / "hand-jit")}
    conda = load_matrix().specs(lock.stack).conda
    create = [
        "micromamba",
        "create",
        "-y",
        "-r",
        work / "hand-mamba",
        "-p",
        prefix,
        "-c",
        "conda-forge",
        *conda,
    ]
    seconds = {"conda": timed(create, log, clean)}
    package = next(package for package in lock.python if package.name == "deepspeed")
    source = sdists.unpack(
        download(package.url, package.filename, package.sha256, find_sources()), work / "hand-source"
    )
    pip: list[str | Path] = [uv.find_uv_bin(), "pip", "install", "--python", python]
    seconds["wheels"] = timed(
        [*pip, *wheel_specs(lock), *sdists.runtime_needs(source), "nvidia-ml-py"], log, clean
    )
    assemble(prefix, prefix / f"lib/python{lock.stack.python}/site-packages")
    active = activated(prefix, clean)
    building = active | BUILD_VARIABLES | {"TORCH_CUDA_ARCH_LIST": ";".join(lock.stack.gpus)}
    stock: list[str | Path] = [
        python,
        "setup.py",
        "build_ext",
        f"-j{len(os.sched_getaffinity(0))}",
        "bdist_wheel",
    ]
    seconds["ops"] = timed(stock, log, building, source)
    seconds["ops"] += timed([*pip, "--no-deps", *source.glob("dist/*.whl")], log, clean)
    (work / "step.py").write_text(FIRST_STEP)
    launch: list[str | Path] = [
        python,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=1",
        "step.py",
    ]
    seconds["first step"] = timed(launch, log, {**active, "LOCAL_SIZE": "1"}, work)
    return seconds


def conda_lock(lock: Lock, work: Path) -> float:
    folder = work / "conda-lock"
    folder.mkdir()
    specs = load_matrix().specs(lock.stack)
    pip = [*wheel_specs(lock), f"deepspeed=={lock.stack.deepspeed}"]
    virtual = {
        "subdirs": {"linux-64": {"packages": {"__glibc": specs.glibc, "__unix": "0", "__linux": "4.18"}}}
    }
    files = {
        "environment.yml": {
            "channels": ["conda-forge"],
            "platforms": ["linux-64"],
            "dependencies": [*specs.conda, {"pip": pip}],
        },
        "virtual-packages.yml": virtual,
        "names.json": {},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    command: list[str | Path] = [
        sys.executable,
        "-m",
        "conda_lock",
        "lock",
        "--conda",
        str(shutil.which("micromamba")),
    ]
    command += ["--pypi_to_conda_lookup_file", (folder / "names.json").as_uri()]
    cold = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "MAMBA_ROOT_PREFIX": str(folder / "mamba")}
    return timed(command, work / "conda-lock.log", cold, folder)
