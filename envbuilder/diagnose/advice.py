"""What the matrix says of a log's versions, and the `make` command that stays nearest to them."""

import shlex
from collections.abc import Collection, Mapping

from envbuilder.matrix import Hardware, Matrix, Request, load_matrix
from envbuilder.matrix.catalog import distance
from envbuilder.matrix.rules import UNKNOWN
from envbuilder.support.errors import BadInput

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


def _releases(matrix: Matrix, field: str, version: str) -> list[str]:
    """The known versions that a whole or partial one stands for, newest first."""
    return [known for known in matrix.catalog.known[field] if f"{known}.".startswith(f"{version}.")]


def _closest(matrix: Matrix, field: str, version: str) -> str:
    same = _releases(matrix, field, version)
    return same[0] if same else min(matrix.catalog.known[field], key=lambda known: distance(known, version))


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


def make_command(versions: Mapping[str, str], change: Collection[str], extras: Collection[str]) -> str:
    """Flags only for what the log shows, so that `make` fits the rest to the machine that it runs on."""
    matrix = load_matrix()
    machine = _machine(matrix, versions)
    kept = {field: version for field, version in versions.items() if field not in change}
    if machine.gpus and "torch" in versions:  # the rules know which torch is the nearest for this GPU
        kept["torch"] = versions["torch"]
    if "torch_cuda" in versions and ("torch" not in change or machine.gpus):
        kept["cuda"] = versions["torch_cuda"]
    asked = {field: _closest(matrix, field, kept[field]) for field in _FLAGS if field in kept}

    verdict = matrix.check(machine.model_copy(update=asked), Hardware())
    if not verdict.ok and "torch" not in asked and "cuda" in asked:  # torch's build dates it
        asked["torch"] = _built_for(matrix, asked["cuda"])
        verdict = matrix.check(machine.model_copy(update=asked), Hardware())
    stack = verdict.stack if verdict.ok else verdict.nearest
    named = [field for field in _FLAGS if field in asked or (field == "torch" and "cuda" in asked)]
    flags = {field: getattr(stack, field) for field in named} if stack else {}
    # A site may have set the torch source to PyPI, and the command must be accepted there too.
    if not matrix.check(machine.model_copy(update={**flags, "torch_source": "pypi"}), Hardware()).ok:
        flags["torch-source"] = "pytorch"
    flags |= {"gpu": ",".join(machine.gpus), "driver": machine.driver or ""}
    words = [word for flag, value in flags.items() if value for word in (f"--{flag}", value)]
    return shlex.join(
        ["envbuilder", "make", *words, *(word for name in sorted(extras) for word in ("--with", name))]
    )
