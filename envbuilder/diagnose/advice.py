"""What the matrix says of a log's versions, and the `make` command that stays nearest to them."""

import shlex
from collections.abc import Collection, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuilder.diagnose.modules import in_group
from envbuilder.diagnose.stated import spelled
from envbuilder.matrix import Extras, Hardware, Matrix, Request, load_matrix
from envbuilder.matrix.catalog import distance
from envbuilder.matrix.rules import UNKNOWN
from envbuilder.support.errors import BadInput
from envbuilder.support.stack import Stack

_FLAGS = ("torch", "cuda", "python", "deepspeed", "bitsandbytes")  # triton follows from torch
_OWN_LIMITS = {"toolkit-nvcc"}  # rules about what envbuilder can make, not about what can work


def problems(versions: Mapping[str, str]) -> tuple[str, ...]:
    """The rules that these versions break. What the log does not show breaks none."""
    matrix, gpu = load_matrix(), versions.get("gpu", "")
    facts = {**UNKNOWN, **versions, "device": gpu, "target": gpu}
    # A warning shows only torch's minor version. A rule counts if every release of that minor breaks it.
    releases = _releases(matrix, "torch", facts["torch"]) or [facts["torch"]]
    answers = [matrix.rules.problems({**facts, "torch": release}) for release in releases]
    messages = []
    for problem in answers[0]:
        always = all(any(other.rule == problem.rule for other in answer) for answer in answers)
        worded = "{" not in problem.message and " ?" not in problem.message  # it names no missing version
        if always and worded and problem.rule not in _OWN_LIMITS:
            messages.append(problem.message)
    return tuple(dict.fromkeys(messages))


def toolchain(versions: Mapping[str, str]) -> str:
    """The toolkit and compiler for the log's torch, if it shows which CUDA that was built for."""
    cuda = versions.get("torch_cuda", "")
    if not (gcc := load_matrix().catalog.column("cuda", cuda, "max_gcc")):
        return ""
    return (
        f"For this torch, point CUDA_HOME at the CUDA {cuda} toolkit, and CC and CXX at gcc {gcc} or older."
    )


def _releases(matrix: Matrix, field: str, version: str) -> list[str]:
    """The known versions that a whole or partial one stands for, newest first."""
    return [known for known in matrix.catalog.known[field] if f"{known}.".startswith(f"{version}.")]


def _built_for(matrix: Matrix, cuda: str) -> str:
    """The newest torch whose default build is nearest to that CUDA."""
    builds = matrix.catalog.pypi_build
    return min(matrix.catalog.known["torch"], key=lambda torch: distance(builds.get(torch) or "0", cuda))


def _machine(matrix: Matrix, versions: Mapping[str, str]) -> Request:
    """The log's GPU and driver, as far as any stack runs on them."""
    gpus, driver = (versions["gpu"],) if "gpu" in versions else (), versions.get("driver")
    for request in (Request(gpus=gpus, driver=driver), Request(gpus=gpus)):
        try:
            if matrix.check(request, Hardware()).ok:
                return request
        except BadInput:  # a compute capability that the matrix does not know
            continue
    return Request()


def _wishes(
    matrix: Matrix, kept: Mapping[str, str], limits: Mapping[str, Requirement]
) -> dict[str, str] | None:
    """The known version nearest to each that is kept, within its limits. None if a limit leaves none."""
    wishes = {}
    for field in _FLAGS:
        within = limits[field].specifier if field in limits else SpecifierSet()
        allowed = [known for known in matrix.catalog.known[field] if within.contains(known)]
        if not allowed:
            return None
        if field in kept:
            same = [known for known in _releases(matrix, field, kept[field]) if known in allowed]
            wishes[field] = same[0] if same else min(allowed, key=lambda known: distance(known, kept[field]))
        elif within:
            wishes[field] = allowed[0]
    return wishes


def _stack(
    matrix: Matrix, machine: Request, wishes: dict[str, str], limits: Mapping[str, Requirement]
) -> Stack | None:
    """As near to the wishes as works, and never outside a limit."""

    def within_limits(stack: Stack) -> bool:
        return all(
            limits[field].specifier.contains(getattr(stack, field)) for field in _FLAGS if field in limits
        )

    verdict = matrix.check(machine.model_copy(update=wishes), Hardware())
    if not verdict.ok and "torch" not in wishes and "cuda" in wishes:  # torch's build dates it
        wishes["torch"] = _built_for(matrix, wishes["cuda"])
        verdict = matrix.check(machine.model_copy(update=wishes), Hardware())
    stack = verdict.stack if verdict.ok else verdict.nearest
    if not stack or within_limits(stack):
        return stack
    ranges = {field: str(limits[field].specifier) or None for field in _FLAGS if field in limits}
    verdict = matrix.check(machine.model_copy(update=ranges), Hardware())
    return verdict.stack if verdict.ok and within_limits(verdict.stack) else None


def make_command(
    versions: Mapping[str, str],
    change: Collection[str],
    extras: Collection[str],
    limits: Mapping[str, Requirement],
) -> str | None:
    """Flags only for what the log shows, so that `make` fits the rest to the machine that it runs on.

    None where no stack is within the limits, and where the command would have nothing to say.
    """
    matrix = load_matrix()
    machine = _machine(matrix, versions)
    kept = {field: version for field, version in versions.items() if field not in change}
    if machine.gpus and "torch" in versions:  # the rules know which torch is the nearest for this GPU
        kept["torch"] = versions["torch"]
    if "torch_cuda" in versions and ("torch" not in change or machine.gpus):
        kept["cuda"] = versions["torch_cuda"]
    if any(
        in_group(name, "for_one_torch") and name in extras for name in limits
    ):  # its release picks the torch
        kept = {field: version for field, version in kept.items() if field == "python"}
    limited = {name: spelled(one) for name, one in limits.items() if one.specifier or one.extras}
    wanted = {
        name: limited.get(name, name) for name in extras if name in limited or not in_group(name, "stack")
    }
    packages = tuple(wanted[name] for name in sorted(wanted) if name not in _FLAGS)
    machine = machine.model_copy(
        update={"extras": Extras(wheels=tuple(one for one in packages if one in limited.values()))}
    )
    wishes = _wishes(matrix, kept, limits)
    if wishes is None or "triton" in wanted or not (stack := _stack(matrix, machine, wishes, limits)):
        return None
    named = [field for field in _FLAGS if field in wishes or (field == "torch" and "cuda" in wishes)]
    flags = {field: getattr(stack, field) for field in named}
    # A site may have set the torch source to PyPI, and the command must be accepted there too.
    if not matrix.check(machine.model_copy(update={**flags, "torch_source": "pypi"}), Hardware()).ok:
        flags["torch-source"] = "pytorch"
    flags |= {"gpu": ",".join(machine.gpus), "driver": machine.driver or ""}
    words = [word for flag, value in flags.items() if value for word in (f"--{flag}", value)]
    words += [word for package in packages for word in ("--with", package)]
    return shlex.join(["envbuilder", "make", *words]) if words else None
