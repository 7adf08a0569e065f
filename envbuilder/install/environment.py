"""Install a Lock into a new prefix."""

from envbuilder.inside.checks import manifest
from envbuilder.install import hash_cache
from envbuilder.install.builds import install_source_packages
from envbuilder.install.context import METADATA, Installation
from envbuilder.install.drift import write_origin
from envbuilder.install.preflight import note_cached
from envbuilder.install.wheels import install_wheels
from envbuilder.lock.conda import call_rattler
from envbuilder.lock.file import LOCK_NAME
from envbuilder.sources.failures import failure
from envbuilder.support.errors import Refused
from envbuilder.support.files import write_text


def install(job: Installation, lock_text: str) -> None:
    vouched = hash_cache.untouched_files()
    with job.reporter.step("Install the conda layer") as step:
        packages = [package.model_dump() for package in job.lock.conda]
        request = {"action": "install", "packages": packages, "prefix": str(job.prefix)}
        call_rattler(request, "installing the conda layer", job.sources, job.logs / "install-conda.log")
        step.detail = f"{len(packages)} packages"
    files = install_wheels(job, vouched)
    note_cached(job.lock)
    log = job.logs / "toolchain.log"
    joined = job.run_python(["-m", "recipe.toolchain"], log)
    if not joined.ok:
        raise failure("setting up CUDA_HOME", joined.output, log)
    install_source_packages(job)
    write_text(job.prefix / METADATA / LOCK_NAME, lock_text)
    write_origin(job.prefix, job.lock)
    final = manifest.scan(job.prefix, files)
    shared = {name for name, entry in files.items() if not entry.content.startswith("->")}
    if edited := shared.intersection(manifest.changes(files, final).get("changed", ())):
        raise Refused(f"{min(edited)} changed while it was being installed.", hint="Run it again.")
    manifest.write(job.prefix, job.lock.digest, final)
    hash_cache.remember(job.prefix)
