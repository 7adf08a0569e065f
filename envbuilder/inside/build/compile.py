"""A build_ext that compiles the files of all ops side by side."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import events
from . import commands

if TYPE_CHECKING:
    from .commands import Command


@dataclass(frozen=True)
class Settings:
    """The `ops` of the install plan's entry."""

    names: list[str]
    stock: bool
    cpu: str
    cpu_flags: list[str]
    joined: list[str]
    one_ptx: list[str]
    jobs: int


@dataclass
class Op:
    name: str
    file: str  # relative to site-packages
    compiles: list[Command]
    link: Command


def _execute(command: Command, *, optional: bool = False) -> bool:
    """The errors of an optional command are not shown: they would be taken for the cause of a later failure."""
    started = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = "" if optional and done.returncode else done.stdout.decode(errors="replace")
    ending = f"exit status {done.returncode} after {time.monotonic() - started:.1f} s"
    print(f"$ {shlex.join(command)}\n{output}{ending}", flush=True)
    return done.returncode == 0


def _stop(message: str) -> None:
    events.emit(error=message)
    os._exit(1)  # at once: envbuilder ends the compilers that are still running


def _with_distinct_stems(sources: list[str]) -> list[str]:
    """setuptools names one object for x.cu and x.cpp, and then compiles only one of them."""
    return [
        shutil.copyfile(source, f"{source[:-3]}_kernels.cu")
        if source.endswith(".cu") and f"{source[:-3]}.cpp" in sources
        else source
        for source in sources
    ]


class Build:
    def __init__(self, settings: Settings, work: Path, op_names: dict[str, str]) -> None:
        self.settings, self.work, self.op_names = settings, work, op_names
        self.ops: list[Op] = []

    def add(self, builder: Any, extension: Any, stock_build: Any) -> None:
        """Let torch and setuptools work out the commands, as each release does it, and note them down."""
        noted: list[Command] = []
        builder.force = True
        builder.compiler.force = True
        builder.compiler.spawn = builder.compiler.call = lambda command, **_: noted.append(
            list(map(str, command))
        )
        extension.sources = _with_distinct_stems(extension.sources)
        stock_build(extension)
        *compiles, link = noted
        name = self.op_names[extension.name]
        compiles = [
            commands.single_threaded(commands.for_cpu(command, self.settings.cpu)) for command in compiles
        ]
        if name in self.settings.one_ptx:
            compiles = [commands.with_one_ptx(command) for command in compiles]
        # Ops may share a source file and compile it with different flags, so each has its own objects.
        objects = {commands.output_of(c): str(self.work / f"{name}-{n}.o") for n, c in enumerate(compiles)}
        compiles = [[objects.get(word, word) for word in command] for command in compiles]
        link = [objects.get(word, word) for word in link]
        self.ops.append(Op(name, builder.get_ext_filename(extension.name), compiles, link))

    def run(self) -> None:
        jobs: list[tuple[Op, list[Command]]] = []
        for op in self.ops:
            plain = [command for command in op.compiles if not commands.is_kernel(command)]
            jobs += [(op, [command]) for command in op.compiles if commands.is_kernel(command)]
            jobs += [(op, plain)] if op.name in self.settings.joined else [(op, [one]) for one in plain]
        # The longest first: kernels, then joined units.
        jobs.sort(key=lambda job: (not commands.is_kernel(job[1][0]), -len(job[1])))
        events.emit(progress=f"0 of {len(jobs)} compiled")
        with ThreadPoolExecutor(self.settings.jobs) as pool:
            futures = [pool.submit(self._compile, *job) for job in jobs]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                events.emit(progress=f"{done} of {len(jobs)} compiled")
            list(pool.map(self._link, self.ops))

    def _compile(self, op: Op, group: list[Command]) -> None:
        if op.name in self.settings.joined and not commands.is_kernel(group[0]):
            unit = commands.joined(group, self.work / f"{op.name}.cpp")
            if _execute(unit, optional=True):
                apart = [commands.output_of(command) for command in group]
                op.link = [word for word in op.link if word not in apart[1:]]
                op.link[op.link.index(apart[0])] = commands.output_of(unit)
                return
            print(f"note: {op.name} does not compile as one unit; compiling its files apart", flush=True)
        for command in group:
            if not _execute(command):
                _stop(f"{commands.source_of(command)} of {op.name} does not compile")

    def _link(self, op: Op) -> None:
        prefix, site = Path(sys.prefix), Path(sysconfig.get_path("purelib"))
        specs = self.work / f"{op.name}.specs"
        specs.write_bytes(subprocess.check_output([os.environ["CXX"], "-dumpspecs"]))
        search = [
            os.path.relpath(path, (site / op.file).parent) for path in (site / "torch/lib", prefix / "lib")
        ]
        link = commands.relocatable(op.link, specs=specs, libraries=prefix / "cuda/lib64", search=search)
        if not _execute(link):
            _stop(f"{op.name} does not link")
