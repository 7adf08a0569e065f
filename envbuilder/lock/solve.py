"""From a Stack to a Lock."""

from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from envbuilder.lock.conda import solve_conda
from envbuilder.lock.model import CondaPackage, Lock, OpSettings
from envbuilder.lock.pins import Pins
from envbuilder.lock.wheels import WheelSolve
from envbuilder.matrix.packages import load_layers
from envbuilder.matrix.stack import Extras, Specs
from envbuilder.sources.mirrors import Sources
from envbuilder.sources.uv_tool import Resolver
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Reporter
from envbuilder.support.stack import Stack


def _distributions(packages: Sequence[CondaPackage]) -> dict[str, str]:
    """The Python distributions that the conda layer brings, by their names on PyPI."""
    layers = load_layers()
    found = {}
    for package in packages:
        if package.name in layers.conda_refused:
            raise Refused(
                f"The conda extras pull in conda's {package.name}, which would replace the stack's own.",
                hint="Take the package that needs it from PyPI instead: list it under `pip:` or with --with.",
            )
        needs_python = any(need.split()[0] == "python" for need in package.depends)
        if needs_python and package.name != "python_abi":
            found[layers.pypi_names.get(package.name) or canonicalize_name(package.name)] = package.version
    return found


def solve(
    stack: Stack,
    specs: Specs,
    extras: Extras,
    ops: OpSettings,
    *,
    pins: Pins,
    sources: Sources,
    reporter: Reporter,
    logs: Path,
) -> Lock:
    with reporter.step("Solve the conda layer") as step:
        conda = solve_conda(stack, specs, extras.conda, pins.conda, sources, logs / "solve-conda.log")
        step.detail = f"{len(conda)} packages" + (", pinned" if pins.conda else "")
    with reporter.step("Solve the wheel layer") as step:
        python = next((package.version for package in conda if package.name == "python"), stack.python)
        resolver = Resolver(python, specs.glibc, sources, logs / "solve-wheels.log")
        solver = WheelSolve(
            stack, specs, resolver, reporter, from_conda=_distributions(conda), pins=pins.python
        )
        wheels = solver.solve(extras)
        step.detail = f"{len(wheels)} packages" + (", pinned" if pins.python else "")
    versions = {package.name: package.version for package in conda} | {
        package.name: package.version for package in wheels
    }
    stack = stack.model_copy(update={"numpy": versions.get("numpy", stack.numpy)})  # an extra may move it
    lock = Lock(stack=stack, extras=extras, ops=ops, conda=conda, python=wheels)
    pins.verify(lock)
    return lock
