"""The packages that are installed: are they the locked ones?"""

from __future__ import annotations

import contextlib
import json
import platform
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .context import REMAKE, Context, Failure, require, some

if TYPE_CHECKING:
    from .context import Details

STACK = ("torch", "deepspeed", "triton", "bitsandbytes", "numpy")


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_packages(*folders: str) -> dict[str, str]:
    """Where a package is on sys.path twice, the one that would be imported."""
    found = reversed(list(metadata.distributions(path=list(folders or sys.path))))
    records: list[Any] = [one.metadata for one in found]
    return {normalised(one["Name"]): one["Version"] for one in records if one and one.get("Name")}


def _differences(locked: dict[str, str], found: dict[str, str]) -> list[str]:
    return [
        f"{name} is {found.get(name, 'missing')}, and the lock has {version}"
        for name, version in locked.items()
        # DeepSpeed adds a local version to the one of its sdist, and flash-attn has one in its file's name alone.
        if version != found.get(name, "").partition("+")[0]
        and found.get(name) not in (version, version.partition("+")[0])
    ]


def lock(context: Context) -> Details:
    from .. import layout, manifest

    locked, prefix = context.lock or {}, Path(sys.prefix)
    recorded = manifest.read(prefix)[0]
    require(
        recorded == locked["digest"],
        f"the environment differs from its lock: it was installed from {recorded or 'no known lock'}",
        REMAKE,
    )
    made_at = Path(layout.origin(prefix)["prefix"])
    require(made_at.exists(), f"the environment was moved, and its scripts still point at {made_at}", REMAKE)
    records = [json.loads(path.read_bytes()) for path in (prefix / "conda-meta").glob("*.json")]
    conda = {record["name"]: record["version"] for record in records}
    wheels = installed_packages(str(layout.site_packages(prefix)))
    hidden = layout.hidden_by_pythonpath(prefix)
    require(
        not (
            taken := [
                f"{name} in {hidden[name]}" for name in sorted(hidden) if normalised(name) in locked["python"]
            ]
        ),
        f"PYTHONPATH hides the locked packages with its own: {some(taken)}",
        "Take that folder off PYTHONPATH, as `module unload` does. `envbuilder run` would use it too.",
    )
    from_conda = {  # pip and setuptools, say, which need not have their conda package's name
        normalised(found[1])
        for record in records
        for file in record.get("files", ())
        if (found := re.search(r"site-packages/([^/-]+)[^/]*\.(dist|egg)-info", file))
    }
    expected = from_conda | set(locked.get("editable", ()))
    added = {name: conda[name] for name in conda.keys() - locked["conda"].keys()}
    added.update({name: wheels[name] for name in wheels.keys() - locked["python"].keys() - expected})
    problems = [
        *_differences(locked["python"], wheels),
        *_differences(locked["conda"], conda),
        *(f"{name} {version} is installed, and not in the lock" for name, version in sorted(added.items())),
        *manifest.drift(prefix, just_installed=locked.get("just_installed", False)),
    ]
    print(*problems, sep="\n")
    fix = f"{REMAKE} To add a package, give it to `make` with --with."
    require(not problems, f"the environment differs from its lock: {some(problems)}", fix)
    return {"conda_packages": len(conda), "python_packages": len(locked["python"])}


def packages(context: Context, checked: Sequence[str] = ()) -> Details:
    """Also reports those of `checked` that are installed, which makes their checks mandatory."""
    installed = installed_packages()
    installed.setdefault("triton", installed.get("pytorch-triton", ""))
    missing = [name for name in STACK if not installed.get(name)]
    names = (*STACK, *checked, *(context.lock["extras"] if context.lock else ()))
    versions = {"python": platform.python_version(), **{n: installed[n] for n in names if installed.get(n)}}
    if missing:
        fix = REMAKE if context.lock else "Install what is missing, or use `envbuilder make`."
        raise Failure(f"not installed: {', '.join(missing)}", fix, {"versions": versions, "missing": missing})
    return {"versions": versions}


def torch_build(context: Context) -> Details:
    import numpy
    import torch

    from .device import require_cuda_build

    require_cuda_build()
    built_for = ".".join(torch.version.cuda.split(".")[:2])
    if context.lock:
        locked = context.lock["torch_cuda"]
        require(
            built_for == locked, f"torch is built for CUDA {built_for}, and the lock says {locked}", REMAKE
        )
    # A torch that was built against numpy 1 imports beside numpy 2, and fails only here.
    require(torch.from_numpy(numpy.ones(3)).numpy().sum() == 3, "torch and numpy cannot share an array")
    require(torch.distributed.is_available() and torch.distributed.is_nccl_available(), "torch has no NCCL")
    versions = {"torch_cuda": built_for}
    with contextlib.suppress(Exception):  # for the record only: `collectives` runs it
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    versions["cudnn"] = str(torch.backends.cudnn.version())  # raises if another cuDNN is loaded than it needs
    return {"versions": versions}
