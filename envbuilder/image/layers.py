"""Share a lock out among the steps of an image build, from stable to changing."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from envbuilder.install.wheel_cache import build_key, op_settings
from envbuilder.lock.model import CondaPackage, Lock, PythonPackage
from envbuilder.matrix.versions import build_tag
from envbuilder.sources.site_settings import CHANNEL

Job = dict[str, Any]

OPS = "deepspeed"
# An extra may move any other package of the stack (fsspec, numpy), so those lie in the last layer.
_WITH_OPS = ("bitsandbytes",)


def _entry(package: PythonPackage) -> dict[str, Any]:
    """With no address where the name will do, so that locks from different mirrors share layers."""
    by_name = package.source in ("pypi", "pytorch")
    return package.model_dump(exclude={"size", "group", *(["url"] if by_name else [])})


def _job(
    lock: Lock,
    conda: Sequence[CondaPackage] = (),
    wheels: Sequence[PythonPackage] = (),
    sources: Sequence[PythonPackage] = (),
    *,
    link: bool = False,
) -> Job:
    job: Job = {
        "channel": CHANNEL,
        "conda": [package.model_dump(exclude={"url", "size", "group"}) for package in conda],
        "wheels": list(map(_entry, wheels)),
        "sources": list(map(_entry, sources)),
        "link": link,  # join CUDA_HOME afresh
    }
    if any(package.source == "pytorch" for package in wheels):
        from envbuilder.sources.torch_index import default_torch_index

        job |= {"torch_index": default_torch_index(), "torch_build": build_tag(lock.stack.torch_cuda)}
    return job


def toolchain(lock: Lock) -> list[CondaPackage]:
    return [package for package in lock.conda if package.group == "stack"]


def base_tag(lock: Lock) -> str:
    """The same for all rows that have the same toolchain."""
    files = json.dumps(sorted(package.sha256 for package in toolchain(lock)))
    stack = lock.stack
    return f"base-cuda{stack.cuda}-py{stack.python}-gcc{stack.gcc}-{hashlib.sha256(files.encode()).hexdigest()[:8]}"


def jobs(lock: Lock) -> dict[str, Job]:
    """What inside/steps.py does in each step."""
    wheels = [package for package in lock.python if package.is_wheel]
    sources = [package for package in lock.python if not package.is_wheel]
    nvidia, torch = ([p for p in wheels if p.group == group] for group in ("nvidia", "torch"))
    with_ops = [p for p in wheels if p.name in _WITH_OPS]
    movable = [p for p in wheels if p.group in ("stack", "extras") and p.name not in _WITH_OPS]
    ops, built_extras = [p for p in sources if p.name == OPS], [p for p in sources if p.name != OPS]
    # py-rattler removes what a request leaves out, so the extras come with the toolchain named again.
    conda = lock.conda if len(toolchain(lock)) < len(lock.conda) else ()
    settings = {"ops": op_settings(lock)}
    identity = {"digest": lock.digest, "builds": sorted(build_key(lock, package) for package in sources)}
    return {
        "toolchain": _job(lock, toolchain(lock), link=True),
        "nvidia": _job(lock, wheels=nvidia),
        "torch": _job(lock, wheels=torch, link=True),
        "compile-ops": _job(lock, (), [p for p in movable if p.group == "stack"], ops) | settings,
        "ops": _job(lock, (), with_ops, ops),
        "compile-extras": _job(lock, conda, movable, built_extras) | settings,
        "extras": _job(lock, conda, movable, built_extras, link=True) | identity,
    }
