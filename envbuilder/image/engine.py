"""The Docker engine, through its own command, so that the user's context and log-ins apply."""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from envbuilder import host
from envbuilder.image import labels
from envbuilder.sources.failures import disk_is_full
from envbuilder.support import cache, process
from envbuilder.support.errors import EnvbuilderError, Refused, Unavailable
from envbuilder.support.files import write_text
from envbuilder.support.progress import Reporter

SHARED_MEMORY = "8g"  # a limit, not a reservation. Docker's own 64 MB stops NCCL and data loaders.
T = TypeVar("T")

_ANSWER_SECONDS = 60
_DENIED = re.compile(r"(?i)unauthorized|denied|no basic auth|authentication required|authorization failed")


@dataclass(frozen=True)
class Image:
    id: str  # the engine's own name for it
    layers: tuple[str, ...]  # digests of the unpacked layers
    labels: dict[str, str]
    tags: tuple[str, ...]
    repo_digests: tuple[str, ...]
    size: int


def last_line(finished: process.Finished) -> str:
    said = [line for line in finished.output.splitlines() if line.strip() and "--help" not in line]
    return said[-1].strip()[:600] if said else f"exit status {finished.returncode}"


@functools.cache
def info() -> dict[str, Any]:
    """What the engine says of itself, or an error that says why it does not."""
    if not shutil.which("docker"):
        raise Unavailable(
            "Docker is not installed: there is no `docker` on PATH.", hint="Install Docker Engine."
        )
    finished = process.run(
        ["docker", "info", "--format", "{{json .}}"], capture=True, timeout=_ANSWER_SECONDS
    )
    try:
        answer: dict[str, Any] = json.loads(finished.stdout)
    except ValueError:
        answer = {}
    if answer.get("ServerVersion"):
        return answer
    cause = " ".join(answer.get("ServerErrors") or ()) or last_line(finished)
    if "permission denied" in cause.lower():
        raise Unavailable(
            f"This user has no permission on Docker's socket: {cause}",
            hint="Join the `docker` group and log in again, or use rootless Docker.",
        )
    raise Unavailable(
        f"No Docker engine answers: {'it timed out' if finished.timed_out else cause}",
        hint="Start it (`systemctl start docker`), or check DOCKER_HOST and `docker context ls`.",
    )


def is_rootless() -> bool:
    return "name=rootless" in (info().get("SecurityOptions") or ())


def failure(doing: str, finished: process.Finished, log: Path | None = None) -> EnvbuilderError:
    hint = None
    if disk_is_full(finished.output):
        hint = "Free some space. `docker system df` shows what Docker holds, and `envbuilder cache` ours."
    return Unavailable(f"Docker failed while {doing}: {last_line(finished)}", hint=hint, log=log)


def docker(doing: str, *arguments: str | Path, on_line: Callable[[str], None] | None = None) -> str:
    info()
    finished = process.run(["docker", *arguments], capture=not on_line, on_line=on_line)
    if not finished.ok:
        raise failure(doing, finished)
    return finished.stdout


def inspect(reference: str) -> Image | None:
    info()
    finished = process.run(["docker", "image", "inspect", reference], capture=True)
    if not finished.ok:
        if re.search(r"(?i)no such (image|object)|invalid reference|not known", finished.output):
            return None
        raise failure(f"looking at {reference}", finished)
    found = json.loads(finished.stdout)[0]
    return Image(
        id=found["Id"],
        layers=tuple(found["RootFS"].get("Layers") or ()),
        labels=(found.get("Config") or {}).get("Labels") or {},
        tags=tuple(found.get("RepoTags") or ()),
        repo_digests=tuple(found.get("RepoDigests") or ()),
        size=found["Size"],
    )


def pull(reference: str, reporter: Reporter) -> Image:
    info()
    layers: dict[str, bool] = {}
    with reporter.step(f"Pull {reference}") as step:

        def follow(line: str) -> None:
            if found := re.match(r"([0-9a-f]{12}): (.*)", line):
                layers[found[1]] = found[2] in ("Pull complete", "Already exists")
                step.detail = f"{sum(layers.values())} of {len(layers)} layers"

        finished = process.run(["docker", "pull", reference], on_line=follow)
        if not finished.ok and _DENIED.search(finished.output):
            raise Unavailable(
                f"The registry refused the log-in for {reference}, or has no such image: {last_line(finished)}",
                hint="Check the name, and run `docker login` for its registry.",
            )
        if not (image := inspect(reference) if finished.ok else None):
            raise failure(f"pulling {reference}", finished)
    return image


def obtain(reference: str, reporter: Reporter) -> Image:
    return inspect(reference) or pull(reference, reporter)


def save(image: Image, take: Callable[[io.BufferedReader], T]) -> tuple[bytes, list[T]]:
    """The image's config, and what `take` made of each layer. They are streamed, so no copy is kept."""
    documents: dict[str, bytes] = {}
    taken: dict[str, T] = {}
    links: dict[str, str] = {}  # a layer that occurs twice
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
        os.mkfifo(pipe := Path(scratch, "image.tar"))
        held = open(pipe, "r+b", buffering=0)  # noqa: SIM115 - so that neither end waits for the other to open

        def write() -> None:
            with held:
                finished = process.run(["sh", "-c", 'exec docker save "$0" >"$1"', image.id, pipe])
            if not finished.ok:
                raise failure("saving the image", finished)

        def read(stream: IO[bytes]) -> None:
            with (
                contextlib.suppress(tarfile.ReadError),
                tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar,
            ):
                for member in tar:
                    if member.issym():
                        links[member.name] = os.path.normpath(f"{member.name}/../{member.linkname}")
                    elif isinstance(file := tar.extractfile(member), io.BufferedReader):
                        if file.peek(2)[:2] in (b'{"', b"[{", b"{\n"):
                            documents[member.name] = file.read()
                        else:
                            taken[member.name] = take(file)
            stream.read()  # the padding

        with pipe.open("rb") as stream:
            process.together([write, lambda: read(stream)])
    listing = json.loads(documents["manifest.json"])
    if len(listing) != 1:
        raise Refused(f"The image {image.id[:19]} holds {len(listing)} platforms, not one.")
    return documents[listing[0]["Config"]], [taken[links.get(name, name)] for name in listing[0]["Layers"]]


def _ids_are_config_digests() -> bool:
    """With containerd's image store, an image's ID is the digest of its manifest instead."""
    return "io.containerd.snapshotter" not in json.dumps(info().get("DriverStatus"))


def config_digest(image: Image) -> str:
    """What a certificate names: it is the same in every engine and every registry."""
    if _ids_are_config_digests():
        return image.id
    note = cache.part("sources") / f"image-{image.id.partition(':')[2]}.txt"
    if not note.exists():
        write_text(note, f"sha256:{hashlib.sha256(save(image, lambda _: None)[0]).hexdigest()}")
    return note.read_text()


def labelled(label: str, value: str) -> Iterator[Image]:
    """The newest first."""
    ids = docker(
        "listing images", "image", "ls", "--quiet", "--no-trunc", "--filter", f"label={label}={value}"
    )
    return filter(None, map(inspect, dict.fromkeys(ids.split())))


def find(digest: str, stack_id: str) -> Image | None:
    """The local image that has this config digest."""
    if _ids_are_config_digests():
        return inspect(digest)
    return next((image for image in labelled(labels.STACK, stack_id) if config_digest(image) == digest), None)


def example_command(reference: str, code: Sequence[Path] = ()) -> str:
    """`code` has the folders to import local packages from."""
    gpus = "--gpus all --ulimit memlock=-1 " if host.gpu_present() else ""
    here = '--user "$(id -u):$(id -g)" -v "$PWD:/work" -w /work'
    paths = {
        path: Path("/work", path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path
        for path in code
    }
    here += "".join(
        f" -v {shlex.quote(f'{path}:{path}')}" for path, inside in paths.items() if path == inside
    )
    here += f" -e {shlex.quote('PYTHONPATH=' + ':'.join(map(str, paths.values())))}" if code else ""
    return f"docker run --rm {gpus}--shm-size {SHARED_MEMORY} {here} {shlex.quote(reference)} python train.py"
