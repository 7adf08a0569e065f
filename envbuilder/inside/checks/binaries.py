"""Were the installed packages' shared libraries built for this torch, this CUDA and these GPUs?"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fnmatch
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from . import elf, fatbin, toolchain
from .context import Context, Details, Failure, package_folder, require, some
from .identity import normalised
from .machine_code import require_code, targets

_OTHER_BUILD = (
    "Take a release that was built for this torch and CUDA, or its source: `envbuilder make` compiles that."
)


def libraries(distribution: metadata.Distribution) -> dict[str, Path]:
    files = (file for file in distribution.files or () if re.search(r"\.so(\.\d+)*$", file.name))
    return {str(file): Path(file.locate()) for file in files}


def _linkages(paths: list[Path]) -> Iterator[tuple[Path, elf.Linkage]]:
    for path in paths:
        with contextlib.suppress(Failure, OSError):  # a linker script, or one for another processor
            yield path, elf.linkage(path)


def extensions(context: Context) -> Details:
    """Loads nothing, so it also finds a library whose package hides that it does not load."""
    import torch

    cuda = (torch.version.cuda or "").partition(".")[0]
    found = {}
    for distribution in metadata.distributions():
        name = normalised(distribution.metadata["Name"] or "")
        if name != "torch" and not name.startswith("nvidia-"):  # the check `libraries` looks at those
            for path, linkage in _linkages(list(libraries(distribution).values())):
                found[name, distribution.version, path.name] = linkage
    torch_own = _linkages(list((package_folder("torch") / "lib").glob("*.so")))
    offered = set().union(*(one.defined for _, one in torch_own), *(one.defined for one in found.values()))
    # Some packages ship a library for each torch or CUDA, told apart by digits. One that fits is enough.
    variants: dict[str, list[str]] = collections.defaultdict(list)
    for (name, version, file), linkage in found.items():
        problem = ""
        if linkage.cuda_majors and cuda not in linkage.cuda_majors:
            problem = f"CUDA {min(linkage.cuda_majors)}, and torch for CUDA {cuda}: {file}"
        elif missing := linkage.from_torch - offered:
            problem = (
                f"another torch than {torch.__version__}: {file} has the undefined symbol: {min(missing)}"
            )
        variants[re.sub(r"\d+", "", f"{name} {file}")].append(
            problem and f"{name} {version} was built for {problem}"
        )
    problems = [every[0] for every in variants.values() if all(every)]
    require(not problems, some(problems, 4), _OTHER_BUILD)
    return {"packages": sorted({key[0] for key, one in found.items() if one.cuda_majors or one.from_torch})}


def load(context: Context, name: str, *patterns: str, share: float = 1) -> Details:
    """Each of the package's libraries that matches loads with every symbol resolved, and serves the targets.

    PTX counts here: makers ship no more than that for the newest GPUs, which are among a row's default targets.
    """
    if not context.on_gpu:
        toolchain.load_driver_stub()
    code = {}
    for file, path in libraries(metadata.distribution(name)).items():
        if not any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
            continue
        has_kernels = fatbin.read(path)
        try:
            ctypes.CDLL(str(path), os.RTLD_NOW)
        except OSError as error:
            raise Failure(f"{name} does not load: {error}", _OTHER_BUILD) from None
        if has_kernels:
            fix = f"Name only GPUs that {name} supports with --gpu, or take another release of it."
            code[path.name] = require_code(name, path, targets(context), fix, share=share, ptx=True)
    require(code, f"{name} was built without its CUDA kernels", _OTHER_BUILD)
    return {"code": code}
