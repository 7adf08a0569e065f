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

from . import commands

if TYPE_CHECKING:
    from .commands import Command


@dataclass(frozen=True)
class Settings:
    """As envbuilder writes them to the job file."""

    ops: list[str]
    gpus: list[str]
    cpu: str
    cpu_flags: list[str]
    joined: list[str]
    one_ptx: list[str]
    jobs: int


@dataclass
class Plan:
    name: str
    file: str  # relative to site-packages
    compiles: list[Command]
    link: Command

    @property
    def has_kernels(self) -> bool:
        return any(map(commands.is_kernel, self.compiles))


def _execute(command: Command) -> bool:
    started = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = done.stdout.decode(errors="replace")
    ending = f"exit status {done.returncode} after {time.monotonic() - started:.1f} s"
    print(f"$ {shlex.join(command)}\n{output}{ending}", flush=True)
    return done.returncode == 0


def _stop(message: str) -> None:
    print(f"error: {message}", flush=True)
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
        self.plans: list[Plan] = []

    def plan(self, builder: Any, extension: Any, stock_build: Any) -> None:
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
        self.plans.append(Plan(name, builder.get_ext_filename(extension.name), compiles, link))

    def run(self) -> None:
        jobs: list[tuple[Plan, list[Command]]] = []
        for plan in self.plans:
            plain = [command for command in plan.compiles if not commands.is_kernel(command)]
            jobs += [(plan, [command]) for command in plan.compiles if commands.is_kernel(command)]
            jobs += [(plan, plain)] if plan.name in self.settings.joined else [(plan, [one]) for one in plain]
        # The longest first: kernels, then joined units.
        jobs.sort(key=lambda job: (not commands.is_kernel(job[1][0]), -len(job[1])))
        print(f"progress: 0 of {len(jobs)} compiled", flush=True)
        with ThreadPoolExecutor(self.settings.jobs) as pool:
            futures = [pool.submit(self._compile, *job) for job in jobs]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                print(f"progress: {done} of {len(jobs)} compiled", flush=True)
            list(pool.map(self._link, self.plans))

    def _compile(self, plan: Plan, group: list[Command]) -> None:
        if plan.name in self.settings.joined and not commands.is_kernel(group[0]):
            unit = commands.joined(group, self.work / f"{plan.name}.cpp")
            if _execute(unit):
                apart = [commands.output_of(command) for command in group]
                plan.link = [word for word in plan.link if word not in apart[1:]]
                plan.link[plan.link.index(apart[0])] = commands.output_of(unit)
                return
            print(f"note: {plan.name} does not compile as one unit; compiling its files apart", flush=True)
        for command in group:
            if not _execute(command):
                _stop(f"{commands.source_of(command)} of {plan.name} does not compile")

    def _link(self, plan: Plan) -> None:
        prefix, site = Path(sys.prefix), Path(sysconfig.get_path("purelib"))
        specs = self.work / f"{plan.name}.specs"
        specs.write_bytes(subprocess.check_output([os.environ["CXX"], "-dumpspecs"]))
        search = [
            os.path.relpath(path, (site / plan.file).parent) for path in (site / "torch/lib", prefix / "lib")
        ]
        link = commands.relocatable(plan.link, specs=specs, libraries=prefix / "cuda/lib64", search=search)
        if not _execute(link):
            _stop(f"{plan.name} does not link")
