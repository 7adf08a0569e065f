"""Install the locked wheels with uv, and keep an edit in one environment out of the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from envbuilder.inside.checks import manifest
from envbuilder.install.context import Installation
from envbuilder.lock.model import PythonPackage
from envbuilder.sources.failures import failure, is_transient
from envbuilder.sources.uv_tool import run_uv
from envbuilder.support.errors import Refused
from envbuilder.support.progress import Step

_DOING = "installing the wheels"


def requirement_line(package: PythonPackage) -> str:
    """By name, so that this machine's mirror serves it. The hash picks the file."""
    where = (
        f" @ {package.url}" if package.source == "url" else f"==={package.version}"
    )  # and no local build of it
    return f"{package.name}{where} --hash=sha256:{package.sha256}"


def _install(
    job: Installation, packages: Sequence[PythonPackage], step: Step, options: Sequence[str]
) -> None:
    log = job.logs / "install-wheels.log"
    command: list[str | Path] = ["pip", "install", "--python", job.python, "--no-deps", "--require-hashes"]
    command += ["--no-build", "--link-mode", "hardlink", "-r", "-", *options]
    from_index = [package.name for package in packages if package.source == "pytorch"]
    variables = job.sources.torch_pages(job.lock.stack.torch_cuda, from_index)
    text = "\n".join(map(requirement_line, packages))
    follow = _follower(step)
    # A warm cache needs no network at all.
    for mode in (["--offline"], [], []):
        finished = run_uv(
            [*command, *mode], job.sources, log, variables=variables, stdin=text, on_line=follow
        )
        if finished.ok:
            return
        if not mode and not is_transient(finished.output):
            break
    raise failure(_DOING, finished.output, log)


def _follower(step: Step) -> Callable[[str], None]:
    started: set[str] = set()
    ended: set[str] = set()

    def follow(line: str) -> None:
        verb, name, *_ = [*line.split(), "", ""]
        if verb in ("Downloading", "Downloaded"):
            (started if verb == "Downloading" else ended).add(name)
            step.detail = f"{len(ended)} of {len(started)} large downloads"

    return follow


def damaged(prefix: Path, files: Mapping[str, manifest.Entry]) -> set[str]:
    """The distributions with a file that is not what their RECORD says. Two may share a file."""
    wrong: dict[str, set[str]] = {}
    right = set()
    for distribution, name, sha256 in manifest.wheel_records(prefix):
        if "/__pycache__/" in name or (name in files and files[name].content == sha256):
            right.add(name)
        else:
            wrong.setdefault(name, set()).add(canonicalize_name(distribution))
    return {owner for name, owners in wrong.items() if name not in right for owner in owners}


def install_wheels(job: Installation, vouched: manifest.Vouched) -> manifest.Files:
    """Returns every file of the prefix, hashed."""
    packages = [package for package in job.lock.python if package.is_wheel]
    with job.reporter.step("Install the wheels") as step:
        _install(job, packages, step, [])
        step.detail = f"{len(packages)} packages"
    with job.reporter.step("Verify the installed files") as step:
        # uv hard-links its cache into environments and never looks at those files again.
        files = manifest.scan(job.prefix, vouched=vouched)
        changed = damaged(job.prefix, files)
        if again := [package for package in packages if package.name in changed]:
            names = [package.name for package in again]
            job.reporter.say(
                f"note: the cached files of {', '.join(names)} differ from the wheel; fetching again"
            )
            log = job.logs / "install-wheels.log"
            cleaned = run_uv(["cache", "clean", *names], job.sources, log)
            if not cleaned.ok:
                raise Refused("Cannot drop the changed files from the cache.", log=log)
            _install(job, again, step, ["--reinstall"])
            files = manifest.scan(job.prefix, files)
        step.detail = f"{len(files)} files"
    return files


def install_built(job: Installation, package: PythonPackage, wheel: Path) -> None:
    """By name, so that no cache path is recorded; and unpacked afresh, so that nothing is shared."""
    log = job.logs / "install-wheels.log"
    command: list[str | Path] = [
        "pip",
        "install",
        "--python",
        job.python,
        "--no-deps",
        "--no-index",
        "--no-cache",
    ]
    command += ["--link-mode", "copy", "--find-links", wheel.parent, f"{package.name}=={package.version}"]
    finished = run_uv(command, job.sources, log, variables={"TMPDIR": str(job.work)})
    if not finished.ok:
        raise failure(f"installing {package.name}", finished.output, log)
