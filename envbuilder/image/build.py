"""Build a lock's CUDA base and stack images."""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from envbuilder.image import engine, labels, layers
from envbuilder.image.context import Context, secrets
from envbuilder.image.engine import Image
from envbuilder.image.render import rendered
from envbuilder.inside import arch, events
from envbuilder.install.environment import HostInstaller, build_failure
from envbuilder.install.wheel_cache import cached_build, get_or_build
from envbuilder.lock.model import Lock
from envbuilder.sources import failures
from envbuilder.support import process
from envbuilder.support.errors import BadInput, EnvbuilderError, Refused, Unavailable
from envbuilder.support.progress import Step

LOCAL_NAME = "envbuilder"
_STEP_OUTPUT = re.compile(r"(?m)^#\d+ \d+\.\d+ (.*)$")


def fixed_tag(stack_id: str, config_digest: str) -> str:
    """A tag that only ever means this one image."""
    return f"{stack_id}-{config_digest.partition(':')[2][:12]}"


def _inputs(lock: Lock, name: str, os_image: Image) -> str:
    """The same whenever a build would be given the same."""
    return hashlib.sha256(json.dumps([rendered(lock, name), os_image.id]).encode()).hexdigest()


def local_name(stack_id: str, image: Image) -> str:
    return f"{LOCAL_NAME}:{fixed_tag(stack_id, engine.config_digest(image))}"


def already_built(lock: Lock, name: str, os_image: Image) -> Image | None:
    """An image that someone built on top of ours has its labels too, but not its name."""
    alike = engine.labelled(labels.INPUTS, _inputs(lock, name, os_image))
    ours = (image for image in alike if any(tag.startswith(f"{LOCAL_NAME}:") for tag in image.tags))
    return next((image for image in ours if local_name(lock.stack.id, image) in image.tags), None)


def check_builder() -> None:
    """From version 23 on, the client has BuildKit only through the buildx plugin."""
    client = engine.docker("asking for its version", "version", "--format", "{{.Client.Version}}")
    if (
        int(re.findall(r"\d+", f"{client} 0")[0]) >= 23
        and not process.run(["docker", "buildx", "version"]).ok
    ):
        raise Unavailable(
            "Docker's buildx plugin is missing, and this Docker cannot build the image without it.",
            hint="Install the package docker-buildx-plugin, or docker-buildx.",
        )


def check_os_image(name: str, image: Image, glibc: str) -> None:
    ask = ["--entrypoint", "sh", image.id, "-c", "getconf GNU_LIBC_VERSION; uname -m"]
    finished = process.run(["docker", "run", "--rm", "--network", "none", *ask])
    if finished.returncode == 125:
        raise engine.failure(f"starting {name}", finished)
    found = re.search(rf"glibc (\d+\.\d+).*\n{arch.MACHINE}", finished.output)
    if not found or Version(found[1]) < Version(glibc):
        raise BadInput(
            f"{name} cannot be the base: it needs a shell and glibc {glibc} or newer for {arch.ARCH_NAME}"
            + (f", and has glibc {found[1]}." if found else "."),
            hint="Choose another --base, such as a current Debian, Ubuntu, Rocky Linux or nvidia/cuda image.",
        )


def _failure(compiled: str | None, finished: process.Finished, log: Path) -> EnvbuilderError:
    doing = f"compiling {compiled}" if compiled else "building the image"
    failed = re.findall(r"(?m)^(#\d+) ERROR", finished.output)
    own = [line for line in finished.output.splitlines() if failed and line.startswith(f"{failed[0]} ")]
    output = "\n".join(_STEP_OUTPUT.findall("\n".join(own)))
    if not output or failures.disk_is_full(finished.output):
        return engine.failure(doing, finished, log)
    error = failures.failure(doing, output, log)
    return build_failure(compiled, output, log) if compiled and not error.hint else error


def _docker_build(
    context: Context, target: str, options: Sequence[str], step: Step, compiled: str | None = None
) -> None:
    def follow(line: str) -> None:
        exporting = re.match(r"#\d+ (exporting.*)", line)
        step.detail = exporting[1] if exporting else events.last("progress", line) or step.detail

    job = context.job
    log = job.logs / "image-build.log"
    # The host's network, so that the build reaches the mirrors and proxies that `make` does.
    command = ["docker", "build", "--network=host", "--progress=plain", f"--target={target}", *options]
    environment = {name: value for name, value in os.environ.items() if name != "BUILDX_BUILDER"}
    environment |= {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1", "BUILDX_GIT_INFO": "0"}
    with secrets(job.sources) as site:
        finished = process.run([*command, *site, context.path], env=environment, log=log, on_line=follow)
    if not finished.ok:
        raise _failure(compiled, finished, log)
    step.detail = ""


def _give_wheels(context: Context, packages: Sequence[dict[str, Any]], target: str) -> None:
    """From the cache that `make` uses. What it lacks is compiled in a build stage, and kept there too."""
    job = context.job
    exported, names = job.work / target, ", ".join(package["name"] for package in packages)

    def compile_all(package: dict[str, Any], out: Path) -> None:
        if not exported.exists():
            for other in packages[packages.index(package) :]:
                if built := cached_build(other["key"]):
                    context.give_wheel(other["name"], built)
                else:
                    context.give_source(other)
            with job.reporter.step(f"Compile {names} in the image") as step:
                _docker_build(context, target, [f"--output={exported}"], step, names)
        shutil.copytree(exported / package["name"], out, dirs_exist_ok=True)

    for package in packages:
        build = functools.partial(compile_all, package)
        context.give_wheel(package["name"], get_or_build(package["key"], build, on_wait=lambda: None))


def _origin(name: str, os_image: Image) -> dict[str, str]:
    """An image that no registry ever held has an ID, and no digest."""
    repository = re.sub(r"(:[^:/@]+)?(@.*)?$", "", name, count=1)
    pairs = [reference.split("@") for reference in (name, *os_image.repo_digests) if "@" in reference]
    digest = next(
        (digest for held, digest in pairs if repository.endswith(held) or name.startswith(held)), ""
    )
    # An empty value stands in place of a label that the OS image has about its own base.
    return {labels.OS_NAME: name, labels.OS_DIGEST: digest, labels.OS_IMAGE_ID: os_image.id}


def _image(context: Context, target: str, marks: dict[str, str], title: str) -> Image:
    job = context.job
    tag = f"{LOCAL_NAME}:building-{os.urandom(6).hex()}"
    with job.reporter.step(title) as step:
        options = [f"--label={name}={value}" for name, value in marks.items()]
        _docker_build(context, target, [*options, f"--tag={tag}"], step)
        if not (image := engine.inspect(tag)):
            raise Unavailable("Docker built the image, and did not keep it.", hint="Use its default builder.")
        step.detail = f"{image.size / 1e9:.2f} GB"
    base = f"{LOCAL_NAME}:{layers.base_tag(job.lock)}"
    engine.docker(
        "naming the image", "tag", tag, base if target == "base" else local_name(job.lock.stack.id, image)
    )
    engine.docker("naming the image", "rmi", tag)
    return image


def build(job: HostInstaller, lock_text: str, name: str, os_image: Image) -> Image:
    """Build on the OS image `name`. Both images get a local tag; the stack's is returned."""
    with job.reporter.step("Prepare the build"):
        context = Context(job, lock_text, name)
    origin = _origin(name, os_image)
    _image(context, "base", origin, "Build the CUDA base")
    plans = layers.plans(job.lock)
    for part in ("ops", "extras"):
        _give_wheels(context, plans[part]["sources"], f"built-{part}")
    marks = {**origin, labels.INPUTS: _inputs(job.lock, name, os_image)}
    image = _image(context, "stack", marks, "Build the stack")
    if image.layers[: len(os_image.layers)] != os_image.layers:
        raise Refused(f"{name} changed during the build.", hint="Run it again.")
    return image
