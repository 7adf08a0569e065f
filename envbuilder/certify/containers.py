"""Docker images and Apptainer's .sif files as Targets."""

import csv
import fcntl
import io
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from envbuilder import host
from envbuilder.certificate.model import Subject
from envbuilder.certify.targets import Launch, Target, python_path
from envbuilder.image import apptainer, build, engine
from envbuilder.image.engine import SHARED_MEMORY, Image
from envbuilder.image.render import base_of, check_reference
from envbuilder.inside.layout import IMAGE_PREFIX as PREFIX
from envbuilder.inside.layout import LOCK
from envbuilder.inside.manifest import sha256_of
from envbuilder.lock.file import LOCK_NAME, parse_lock, read_lock
from envbuilder.lock.model import Lock
from envbuilder.support import process
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.progress import Reporter

SCHEME = "docker://"
_LOCK = f"{PREFIX}/{LOCK}"
_READ_LOCK = ("sh", "-c", f"if [ -e {_LOCK} ]; then cat {_LOCK}; fi")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_COUNT_GPUS = """\
import ctypes, sys
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
sys.exit(0 if count.value else "CUDA finds no device (error %d)" % status)
"""
# A container outlives its client. This ends it when envbuilder lets go of a file, which even a kill -9 does.
_LIFELINE = """\
import fcntl, os, subprocess, sys, threading
def watch():
    fcntl.flock(open(sys.argv[1]), fcntl.LOCK_SH)
    os._exit(137)
threading.Thread(target=watch, daemon=True).start()
status = subprocess.call([sys.executable] + sys.argv[2:])
os._exit(128 - status if status < 0 else status)
"""


def _csv(*fields: str) -> str:
    """--mount is read as CSV, so a path may hold commas and colons."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _mounts(folders: Sequence[Path]) -> list[str]:
    kinds = {folder: ["readonly"] if folder != folders[0] else [] for folder in folders}
    return [
        f"--mount={_csv('type=bind', f'src={path}', f'dst={path}', *kind)}" for path, kind in kinds.items()
    ]


def _working_folder(folders: Sequence[Path]) -> Path:
    """A user's script runs where the user is, if that is visible."""
    return Path.cwd() if any(Path.cwd().is_relative_to(folder) for folder in folders) else folders[0]


def _variables(own: Mapping[str, str]) -> dict[str, str]:
    return {**{name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}, **own}


def _python(lock: Lock | None) -> str:
    return f"{PREFIX}/bin/python" if lock else "python3"


def _docker_run(image: Image, command: Sequence[str], *options: str) -> list[str]:
    # A rootless engine's root is this user.
    user = "0:0" if engine.is_rootless() else f"{os.getuid()}:{os.getgid()}"
    common = ["--rm", f"--user={user}", "--security-opt=label=disable", f"--entrypoint={command[0]}"]
    return ["docker", "run", *common, *options, image.id, *command[1:]]


def require_gpu_access(image: Image, python: str | None = None) -> None:
    """On a host with a GPU. With no Python to ask the driver, only that the engine can hand a GPU over."""
    if not host.gpu_present():
        return
    command = [python, "-c", _COUNT_GPUS] if python else ["sh", "-c", "true"]
    # An nvidia/cuda base asks for a newer driver than the stack on top of it will.
    settings = {**_variables({}), **({} if python else {"NVIDIA_DISABLE_REQUIRE": "1"})}
    options = [f"--env={name}={value}" for name, value in settings.items()]
    finished = process.run(_docker_run(image, command, "--gpus=all", *options), timeout=300)
    if not finished.ok:
        raise Unavailable(
            f"This host has a GPU, and a container cannot see it: {engine.last_line(finished)}",
            hint="Install the NVIDIA container toolkit (nvidia-container-toolkit), run "
            "`nvidia-ctk runtime configure --runtime=docker`, and restart Docker.",
        )


@dataclass(frozen=True)
class _Docker:
    subject: Subject
    lock: Lock | None
    image: Image
    code: Sequence[Path] = ()  # a project's import roots, for its --check scripts
    held: list[IO[str]] = field(default_factory=list)

    def python(
        self, arguments: Sequence[str], *, folders: Sequence[Path], variables: Mapping[str, str]
    ) -> Launch:
        lifeline = folders[0] / "lifeline"
        if self.code:
            folders, variables = (
                [*folders, *self.code],
                {**variables, "PYTHONPATH": ":".join(map(str, self.code))},
            )
        self.held.append(lifeline.open("w"))
        fcntl.flock(self.held[-1], fcntl.LOCK_EX)
        options = [f"--shm-size={SHARED_MEMORY}", f"--workdir={_working_folder(folders)}", *_mounts(folders)]
        if host.gpu_present():
            options += ["--gpus=all", *([] if engine.is_rootless() else ["--ulimit=memlock=-1"])]
        # Ours must work under a read-only root. Another's gets the home and the name that ours make up.
        settings = _variables(variables if self.lock else {"HOME": "/tmp", "USER": "certify", **variables})
        options += [*(["--read-only"] if self.lock else []), *(f"--env={n}={v}" for n, v in settings.items())]
        command = [_python(self.lock), "-I", "-S", "-c", _LIFELINE, str(lifeline), *arguments]
        return Launch(_docker_run(self.image, command, *options), os.environ)


def lock_in(image: Image) -> Lock | None:
    finished = process.run(_docker_run(image, _READ_LOCK, "--network=none"), capture=True)
    if not finished.ok:
        raise engine.failure("starting a container of the image", finished)
    return parse_lock(finished.stdout, "The lock in the image") if finished.stdout else None


def docker_image(image: Image, code: Sequence[Path] = ()) -> Target:
    """By its ID, so that a tag which moves meanwhile changes nothing."""
    lock = lock_in(image)
    require_gpu_access(image, _python(lock))
    return _Docker(Subject(kind="image", image_digest=engine.config_digest(image)), lock, image, code)


def made_image(folder: Path) -> Target | None:
    """The image that `make --image` built of this folder, if the engine here has it."""
    name = base_of(folder)
    try:
        os_image = engine.inspect(name) if name and shutil.which("docker") else None
    except Unavailable:
        return None
    image = name and os_image and build.already_built(read_lock(folder / LOCK_NAME), name, os_image)
    return docker_image(image) if image else None


@dataclass(frozen=True)
class _Sif:
    subject: Subject
    lock: Lock | None
    path: Path
    start: Sequence[str]

    def python(
        self, arguments: Sequence[str], *, folders: Sequence[Path], variables: Mapping[str, str]
    ) -> Launch:
        options = [*(["--nv"] if host.gpu_present() else []), f"--pwd={_working_folder(folders)}"]
        passed_on = {**_variables(variables), **python_path()}  # as a plain `apptainer exec` does
        settings = {f"APPTAINERENV_{name}": value for name, value in passed_on.items()}
        command: list[str | Path] = [*self.start, *options, *_mounts(folders), self.path, _python(self.lock)]
        return Launch([*command, *arguments], {**_without_overlays(), **settings})


def _without_overlays() -> dict[str, str]:
    """The file alone is the subject, not what the caller's shell would lay over it."""
    added = ("ENV_", "_OVERLAY", "_BIND", "_MOUNT", "_ENV")
    dropped = tuple(tool + kind for tool in ("APPTAINER", "SINGULARITY") for kind in added)
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def sif(path: Path) -> Target:
    """A file from `envbuilder pull` stands for the image that it was made of, and any other for itself."""
    path = path.absolute()
    if not process.run([apptainer.program(), "sif", "header", path]).ok:
        raise BadInput(f"{path} is not an Apptainer image.")
    # Root in a container often lacks the capabilities that Apptainer would keep for it.
    start = [apptainer.program(), "exec", "--cleanenv", *(["--no-privs"] if os.getuid() == 0 else [])]
    finished = process.run([*start, path, *_READ_LOCK], env=_without_overlays(), capture=True)
    if not finished.ok:
        raise Unavailable(f"Apptainer cannot start {path}: {engine.last_line(finished)}")
    lock = parse_lock(finished.stdout, f"The lock in {path}") if finished.stdout else None
    digest = apptainer.origin(path) or f"sha256:{sha256_of(path)}"
    return _Sif(Subject(kind="image", image_digest=digest), lock, path, start)


def container(text: str) -> Target:
    """The target for `docker://REF`, which is pulled if the engine lacks it, or for a .sif file."""
    if text.startswith(SCHEME):
        return docker_image(engine.obtain(check_reference(text.removeprefix(SCHEME)), Reporter()))
    path = Path(os.path.expanduser(text))
    if not path.is_file():
        raise BadInput(f"{text} does not exist.")
    return sif(path)
