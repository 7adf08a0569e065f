"""Share the install plan out among the steps of an image build, from stable to changing."""

import hashlib
import json
from typing import Any

from envbuilder.install.plan import Plan, install_plan
from envbuilder.lock.model import Lock
from envbuilder.matrix.packages import load_package, read_facts
from envbuilder.support.record import Record


class RdmaFile(Record):
    packages: tuple[dict[str, str], ...]


def _rdma() -> list[dict[str, Any]]:
    return [{**package, "depends": []} for package in read_facts(RdmaFile, "rdma.toml").packages]


def base_tag(lock: Lock) -> str:
    """The same for all rows that have the same toolchain."""
    files = json.dumps(
        [*sorted(package.sha256 for package in lock.conda if package.group == "stack"), *_rdma()]
    )
    stack = lock.stack
    return f"base-cuda{stack.cuda}-py{stack.python}-gcc{stack.gcc}-{hashlib.sha256(files.encode()).hexdigest()[:8]}"


def plans(lock: Lock) -> dict[str, Plan]:
    """The plan of each step, which inside/image.py runs."""
    whole = install_plan(lock, "")  # the build adds the lock's text

    def step(**parts: Any) -> Plan:
        places = {name: whole[name] for name in ("channel", "torch_index")}
        return {**places, "conda": [], "wheels": [], "sources": [], "link": False, **parts}

    def of(group: str, packages: list[Any]) -> list[Any]:
        return [package for package in packages if package["group"] == group]

    wheels, toolchain = whole["wheels"], of("stack", whole["conda"])
    fixed = [package for package in of("stack", wheels) if load_package(package["name"]).fixed]
    # An extra may move any other package of the stack (fsspec, numpy), so those lie in the last layer.
    movable = [package for package in of("stack", wheels) if package not in fixed]
    ops = [package for package in whole["sources"] if "ops" in package]
    extras = step(
        # py-rattler removes what a request leaves out, so the extras come with the toolchain named again.
        conda=whole["conda"] if toolchain != whole["conda"] else [],
        wheels=movable + of("extras", wheels),
        sources=[package for package in whole["sources"] if package not in ops],
        link=True,
    )
    return {
        "toolchain": step(conda=toolchain, rdma=_rdma(), link=True),
        "nvidia": step(wheels=of("nvidia", wheels)),
        "torch": step(wheels=of("torch", wheels), link=True),
        "compile-ops": step(wheels=movable, sources=ops, link=True),
        "ops": step(wheels=fixed, sources=ops),
        "compile-extras": extras,
        "extras": extras | {"record": whole["record"]},
    }
