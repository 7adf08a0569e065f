"""The version and needs of a source package whose setup.py imports torch, before there is a torch to import."""

import json
import os
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.inside.install import INSIDE
from envbuilder.matrix.packages import load_package
from envbuilder.support import process
from envbuilder.support.errors import Refused
from envbuilder.support.stack import Stack

_SECONDS = 300


def describe(name: str, project: Path, stack: Stack, log: Path) -> tuple[str, list[str], list[str]]:
    """Its version, and what it needs to run and to build. torch and nvcc are stand-ins with the stack's versions."""
    gpus = ";".join(stack.gpus)
    variables = {
        variable: value.format(gpus=gpus, sms=gpus.replace(".", ""), jobs=1)
        for variable, value in load_package(name).build.variables.items()
    }
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
        out = Path(scratch, "described.json")
        env = {"PATH": os.environ.get("PATH", ""), "HOME": scratch, "TORCH_CUDA_ARCH_LIST": gpus, **variables}
        command: process.Command = [
            sys.executable,
            INSIDE,
            "build.describe",
            project,
            out,
            stack.torch,
            stack.torch_cuda,
        ]
        finished = process.run(command, env=env, log=log, timeout=_SECONDS)
        if not out.exists():
            cause = (finished.output.strip().splitlines() or ["it printed nothing"])[-1]
            raise Refused(
                f"The setup.py of {name} cannot say what it needs: {cause[:300]}",
                hint="Give a wheel or an sdist of it in place of this address.",
                log=log,
            )
        facts = json.loads(out.read_bytes())
    needs = list(facts["needs"])
    for key, texts in facts["extras"].items():
        extra, _, condition = key.partition(":")
        for found in map(Requirement, texts):
            marks = [
                f"({mark})" for mark in (found.marker, condition, extra and f'extra == "{extra}"') if mark
            ]
            found.marker = None
            needs.append(f"{found} ; {' and '.join(marks)}" if marks else str(found))
    # A local version may hold the date or the builder's CUDA.
    return Version(facts["version"]).public, needs, facts["build_needs"]
