"""Build each locked source package with the environment's own toolchain."""

import functools
import json
import shutil
from pathlib import Path

from envbuilder import host
from envbuilder.diagnose import explain
from envbuilder.install.context import METADATA, Installation
from envbuilder.install.wheel_cache import build_key, get_or_build, op_settings
from envbuilder.install.wheels import install_built
from envbuilder.lock import sdists
from envbuilder.lock.model import PythonPackage
from envbuilder.lock.pylock import address
from envbuilder.matrix import load_matrix
from envbuilder.sources.download import cached, download
from envbuilder.sources.failures import disk_is_full, full_disk
from envbuilder.sources.uv_tool import Resolver
from envbuilder.support import process
from envbuilder.support.errors import EnvbuilderError, Refused
from envbuilder.support.progress import Step

_COMPILER_BYTES = 2 << 30  # the peak of one compiler that parses torch's headers
_OPS_NAMED = 5  # in a progress line


def compile_jobs() -> int:
    return max(1, min(host.cores(), host.memory_bytes() // _COMPILER_BYTES))


def fetch_project(job: Installation, package: PythonPackage, log: Path) -> Path:
    folder = job.work / f"source-{package.name}"
    if package.source == "git":
        return sdists.check_out(package, folder, job.sources, log) / (package.subdirectory or "")
    archive = cached(package.filename, package.sha256)
    if not archive:
        url = package.url
        if package.source == "pypi":
            stack = job.lock.stack
            resolver = Resolver(stack.python, load_matrix().specs(stack).glibc, job.sources, log)
            url = address(resolver.locate_sdist(package.name, package.version)["sdist"])
        archive = download(url, package.filename, package.sha256, job.sources)
    return sdists.unpack(archive, folder) / (package.subdirectory or "")


def _failure(
    job: Installation, package: PythonPackage, finished: process.Finished, log: Path
) -> EnvbuilderError:
    if disk_is_full(finished.output, job.work):
        return full_disk(f"building {package.name}", log)
    # An attempt to compile an op as one unit may fail harmlessly before the real error.
    output = finished.output.rpartition("compiling its files apart")[2]
    diagnosis = explain(output, suggest=False)
    verdicts = [line[7:] for line in output.splitlines() if line.startswith("error: ")]
    headline = f"{package.name} {package.version} failed to build" + (f": {verdicts[-1]}" if verdicts else "")
    evidence = diagnosis.evidence or "\n".join(output.splitlines()[-5:])
    hint = diagnosis.fix if diagnosis.blame in ("environment", "host") else None
    return Refused(f"{headline}\n{evidence[:2000]}", hint=hint, log=log)


def _build(job: Installation, package: PythonPackage, step: Step, out: Path) -> None:
    def follow(line: str) -> None:
        if line.startswith("progress: "):
            step.detail = line.removeprefix("progress: ")

    log = job.logs / f"build-{package.name}.log"
    project = fetch_project(job, package, log)
    if package.name == "deepspeed":
        settings = job.work / "ops-settings.json"
        settings.write_text(json.dumps({**op_settings(job.lock), "jobs": compile_jobs()}))
        finished = job.run_python(["-m", "recipe.build_ops", settings, project, out], log, on_line=follow)
    else:
        gpus = ";".join(job.lock.stack.gpus)
        finished = job.run_python(["-m", "recipe.build_extra", project, out, gpus, str(compile_jobs())], log)
    if not finished.ok:
        raise _failure(job, package, finished, log)
    shutil.rmtree(job.work / f"source-{package.name}")
    step.detail = "compiled"


def install_source_packages(job: Installation) -> None:
    packages = [package for package in job.lock.python if not package.is_wheel]
    for package in sorted(packages, key=lambda package: package.name != "deepspeed"):
        title = f"Build {package.name} {package.version}"
        if package.name == "deepspeed" and (ops := job.lock.ops.names):
            title += f" with {', '.join(ops)}" if len(ops) <= _OPS_NAMED else f" with {len(ops)} ops"
        with job.reporter.step(title) as step:
            folder = get_or_build(
                build_key(job.lock, package),
                functools.partial(_build, job, package, step),
                on_wait=functools.partial(setattr, step, "detail", "waiting for another make's build"),
            )
            step.detail = "compiled" if step.detail == "compiled" else "from the cache"
            install_built(job, package, next(folder.glob("*.whl")))
        if package.name == "deepspeed":
            shutil.copyfile(folder / "ops.json", job.prefix / METADATA / "ops.json")
