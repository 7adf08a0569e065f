"""Rewrite the compiler commands that setuptools and torch would run for an op."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Command = list[str]

_GENCODE = re.compile(r"-gencode=arch=compute_(\d+),code=(sm|compute)_\1")
_CONSTANT = re.compile(r"^(?:static )?const [\w:]+ (\w+) =", re.MULTILINE)
_FIRST_AMPERE = 80
# Tensors and their Python bindings, without the C++ frontend (nn, optim, data) that takes a third of a compile.
_SLIM_EXTENSION_H = """\
#pragma once
#include <torch/types.h>
#include <torch/utils.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
"""


def source_of(command: Command) -> str:
    return command[command.index("-c") + 1]


def is_kernel(command: Command) -> bool:
    return source_of(command).endswith(".cu")


def output_of(command: Command) -> str:
    return command[command.index("-o") + 1]


def for_cpu(command: Command, cpu: str) -> Command:
    """No debug information, and the locked CPU in place of the builder's own."""
    return [f"-march={cpu}" if word == "-march=native" else word for word in command if word != "-g"]


def single_threaded(command: Command) -> Command:
    """The build runs one job per core already, and each nvcc thread is a whole compiler's memory."""
    return [word for word in command if not word.startswith("--threads")]


def with_one_ptx(command: Command) -> Command:
    """Parse the kernel once for all targets from 8.0 on. ptxas still makes machine code for each."""
    shared = [
        found for word in command if (found := _GENCODE.fullmatch(word)) and int(found[1]) >= _FIRST_AMPERE
    ]
    lowest = min((int(found[1]) for found in shared), default=0)
    codes = {found[0]: f"sm_{found[1]}" if found[2] == "sm" else f"compute_{lowest}" for found in shared}
    return [
        f"-gencode=arch=compute_{lowest},code={codes[word]}" if word in codes else word for word in command
    ]


def joined(commands: Sequence[Command], unit: Path) -> Command:
    """One command that compiles all of these C++ files as a single unit, which is written to `unit`."""
    sources = [Path(source_of(command)).absolute() for command in commands]
    for header in {header for source in sources for header in source.parent.glob("*.h")}:
        text = header.read_bytes()
        if b"#pragma once" not in text:  # in the build's copy only; the wheel ships another
            header.write_bytes(b"#pragma once\n" + text)
    # Each file keeps its own private constants, even where two files use one name.
    constants = [set(_CONSTANT.findall(source.read_text("utf-8"))) for source in sources]
    uses = Counter(name for names in constants for name in names)
    lines = ["#include <torch/extension.h>"]
    for number, (source, names) in enumerate(zip(sources, constants)):  # noqa: B905
        clashing = sorted(name for name in names if uses[name] > 1)
        lines += [f"#define {name} {name}_{number}" for name in clashing]
        lines += [f'#include "{source}"', *(f"#undef {name}" for name in clashing)]
    unit.write_text("\n".join(lines) + "\n")
    swaps = {source_of(commands[0]): str(unit), output_of(commands[0]): str(unit.with_suffix(".o"))}
    slim = unit.with_suffix(".include")
    (slim / "torch").mkdir(parents=True)
    (slim / "torch/extension.h").write_text(_SLIM_EXTENSION_H)
    compiler, *words = (swaps.get(word, word) for word in commands[0])
    return [compiler, f"-I{slim}", *words]


def relocatable(link: Command, *, specs: Path, libraries: Path, search: Sequence[str]) -> Command:
    """Search only next to the op itself, never in the environment that happened to build it.

    `specs` are gcc's built-in ones: conda's add the prefix to every link. --as-needed keeps libcuda, which
    exists only beside a driver, out of ops that name it and never call it.
    """
    driver, *rest = (word for word in link if not word.startswith(("-Wl,-rpath,", "-Wl,-R")))
    ours = [f"-specs={specs}", f"-L{libraries}", "-Wl,--as-needed"]
    paths = [f"-Wl,-rpath,$ORIGIN/{folder}" for folder in search]
    return [driver, *ours, *rest, "-fopenmp", "-Wl,--disable-new-dtags", *paths]
