"""`pack`, and what a pack does when it is run: `make`, with the pack in place of the network and the cache."""

import functools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from envbuilder import host
from envbuilder.inside.install import Installer, Task
from envbuilder.inside.layout import LOCK_NAME, OPS_NAME
from envbuilder.inside.manifest import sha256_of
from envbuilder.install import preflight, wheel_cache
from envbuilder.install.environment import HostInstaller, install
from envbuilder.install.plan import install_plan
from envbuilder.lock.file import format_lock, read_lock
from envbuilder.lock.model import NATIVE, Lock
from envbuilder.matrix import load_matrix
from envbuilder.pack import archive, private, runtime
from envbuilder.pack.files import PinnedFile, conda_file, fetch
from envbuilder.sources.mirrors import find_sources
from envbuilder.sources.uv_tool import Resolver
from envbuilder.support import cache, process
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.progress import Reporter, typed
from envbuilder.support.templates import render
from envbuilder.workflow.folder import Folder
from envbuilder.workflow.lock_plan import Locked, LockPlan
from envbuilder.workflow.make import Made, make
from envbuilder.workflow.options import MakeOptions, StackFlags

LAUNCHER = "envbuilder"
_RUNTIME_BYTES = 250e6


@dataclass(frozen=True)
class Packed:
    lock: Lock
    size: int
    sha256: str


def _packable(folder: Folder, out: Path) -> Lock:
    if not (lock := folder.read_lock()):
        raise BadInput(
            f"{typed(folder.root)} has no {LOCK_NAME}.", hint="Run `envbuilder make` or `lock` first."
        )
    if lock.ops.cpu == NATIVE:
        raise BadInput(
            "This lock's ops are for one CPU, and a pack is for any.", hint="Lock it without --native."
        )
    if not out.parent.is_dir():
        raise BadInput(f"{out.parent} is not a folder.")
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(archive.START)) == archive.START:
                return lock
    if os.path.lexists(out):
        raise BadInput(f"{out} exists, and is not a pack.", hint="--out takes the name of a new file.")
    return lock


def _built_wheels(lock: Lock, folder: Folder, reporter: Reporter) -> dict[str, Path]:
    """By package. What the cache lacks is built, in an environment that is then thrown away."""
    keys = {one.name: wheel_cache.build_key(lock, one) for one in lock.python if not one.is_wheel}
    if not all(map(wheel_cache.cached_build, keys.values())):
        preflight.check_machine(load_matrix().specs(lock.stack).glibc)
        preflight.check_prefix(folder.next_prefix)
        folder.store.mkdir(parents=True, exist_ok=True)
        preflight.check_disk(lock, folder.store)
        alone = lock.model_copy(update={"extras": lock.extras.model_copy(update={"editables": ()})})
        install(alone, "", folder.next_prefix, folder.work, folder.run_logs, reporter)
        shutil.rmtree(folder.next_prefix)
    return {name: cache.part("built") / key for name, key in keys.items()}


def _locked_files(lock: Lock, resolver: Resolver) -> dict[str, tuple[Path, str]]:
    wanted = {
        f"conda/{one.subdir}/{one.filename}": conda_file(
            one.subdir, one.filename, one.sha256, resolver.sources
        )
        for one in lock.conda
    }
    for one in (package for package in lock.python if package.source != "git"):
        url = one.url if one.source == "url" else ""
        build = lock.stack.torch_cuda if one.source == "pytorch" else ""
        file = PinnedFile(one.filename, one.sha256, url, f"{one.name}==={one.version}", build)
        wanted[f"files/{one.name}/{one.filename}"] = file
    paths = fetch(list(wanted.values()), resolver)
    return {name: (path, file.sha256) for (name, file), path in zip(wanted.items(), paths, strict=True)}


def pack(path: Path, out: Path, reporter: Reporter) -> Packed:
    folder, out = Folder(path), out.expanduser().absolute()
    lock, sources = _packable(folder, out), find_sources()
    need, free = (
        sum(p.size or 0 for p in lock.packages) + 2 * _RUNTIME_BYTES,
        shutil.disk_usage(out.parent).free,
    )
    if free < need:
        raise Unavailable(
            f"Too little disk: {need / 1e9:.1f} GB is needed at {out.parent}, and {free / 1e9:.1f} GB is free."
        )
    for local in lock.extras.editables:
        reporter.say(f"note: the code of {local.name} is not locked, so it is not packed. Copy it yourself.")
    glibc, log = load_matrix().specs(lock.stack).glibc, folder.run_logs / "pack.log"
    beside = tempfile.TemporaryDirectory(prefix=".pack-", dir=out.parent)
    with beside as name, folder.exclusive(reporter), cache.in_use():
        scratch, built = Path(name), _built_wheels(lock, folder, reporter)
        with reporter.step("Fetch the locked files"):
            files = _locked_files(lock, Resolver(lock.stack.python, lock.glibc or glibc, sources, log))
            tools = runtime.fetch_files(glibc, sources, log)
        with reporter.step(f"Write {typed(out)}"):
            for package, source in built.items():
                for file in (*source.glob("*.whl"), *source.glob(OPS_NAME)):
                    copy = scratch / f"{package}-{file.name}"
                    (private.copy_built_wheel if file.suffix == ".whl" else shutil.copyfile)(file, copy)
                    files[f"built/{package}/{file.name}"] = copy, sha256_of(copy)
            texts = {LOCK_NAME: format_lock(private.portable(lock)), runtime.MAIN: render("pack/main.py.j2")}
            runtime.write(scratch / "runtime.tar", tools, texts, scratch / "runtime")
            archive.write(scratch / "pack", lock, scratch / "runtime.tar", files)
            (scratch / "pack").replace(out)
            return Packed(lock, out.stat().st_size, sha256_of(out))


class _PackInstaller(HostInstaller):
    """It compiles nothing, and keeps no cache: so no file is shared, and none counts twice against a quota."""

    def run(
        self, task: Task, command: process.Command, env: Mapping[str, str], stdin: str | None = None
    ) -> None:
        super().run(task, command, {**env, "UV_OFFLINE": "1"}, stdin)
        for unpacked in self.work.glob("*-cache"):
            shutil.rmtree(unpacked)

    is_built, get_or_build = Installer.is_built, Installer.get_or_build


def _install_from(file: Path, plan: LockPlan, locked: Locked, reporter: Reporter) -> Path:
    folder, lock = plan.folder, locked.lock
    preflight.check_disk(lock, folder.store, file.stat().st_size)
    installer = _PackInstaller(lock, folder.next_prefix, folder.work, folder.run_logs, reporter)
    with reporter.step("Unpack the files"):
        wheels = {f"files/{one.name}/{one.filename}" for one in lock.python if one.is_wheel}
        archive.extract(file, folder.work, wheels, host.cores())
    installer.files, installer.built, installer.caches = folder.work / "files", folder.work / "built", {}
    installer.environ = {
        **installer.sources.environment,
        "ENVBUILDER_CONDA_MIRROR": (folder.work / "conda").as_uri(),
    }
    installer.install(install_plan(lock, locked.text))
    return folder.next_prefix


def unpack(file: Path, options: MakeOptions, reporter: Reporter) -> Made:
    """Runs in the pack's own runtime, which its script has put in the folder."""
    here, folder = Path(sys.prefix).resolve(), Folder(options.out or Path())
    launcher, existed = folder.path / LAUNCHER, folder.prefix is not None
    os.environ.pop("ENVBUILDER_MATRICES_DIR", None)
    try:
        if folder.is_project or ((old := folder.read_lock()) and old.asked.project):
            raise BadInput(
                f"{folder.root} is a project, whose lock this would replace.", hint="Choose another --out."
            )
        folder.refuse_foreign([LAUNCHER], environment=True)
        folder.store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="cache-", dir=folder.store) as unused:
            os.environ["ENVBUILDER_CACHE_DIR"] = unused  # a home folder may be full, or read-only
            # With --build-only, this may be a login node, whose own GPU says nothing of the job's.
            gpus = read_lock(here / LOCK_NAME).stack.gpus if options.build_only else None
            options = replace(options, flags=StackFlags(gpus=gpus), lock_file=here / LOCK_NAME)
            made = make(options, reporter, functools.partial(_install_from, file))
    except BadInput:
        if not existed and not folder.prefix:
            shutil.rmtree(here, ignore_errors=True)
        raise
    if not made.kept_previous:
        command = shlex.join([str(here / runtime.PYTHON), "-I", str(here / runtime.MAIN)])
        with folder.exclusive(reporter):
            folder.write_generated({LAUNCHER: f'#!/bin/sh\nexec {command} "$@"\n'})
            launcher.chmod(0o755)
            for older in folder.root.glob(archive.RUNTIMES + "?" * 12):
                if older != here:
                    shutil.rmtree(older, ignore_errors=True)
    return made
