"""The files that let `docker build` make an image of a lock, with no envbuilder installed."""

import contextlib
import json
import re
from pathlib import Path

from envbuilder.image import labels, layers
from envbuilder.inside import activation
from envbuilder.inside.layout import IMAGE_PREFIX, IMAGE_RDMA
from envbuilder.lock.model import Lock
from envbuilder.matrix import summary
from envbuilder.support.errors import BadInput
from envbuilder.support.paths import PACKAGE, templates_dir
from envbuilder.support.templates import render

FOLDER = "image-recipe"
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@-]{0,400}", re.ASCII)
_DRIVER = "/usr/local/nvidia"  # where Kubernetes on some clouds mounts the driver


def check_reference(text: str) -> str:
    if not _REFERENCE.fullmatch(text):
        raise BadInput(f"{text[:200]!r} is not the name of an image.", hint="For example: ubuntu:24.04")
    return text


def default_base() -> str:
    return (templates_dir() / "image/default-base.txt").read_text("utf-8").strip()


def base_of(folder: Path) -> str | None:
    """The OS image that a folder was last rendered for. It stands until --base names another."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^ARG BASE=(\S+)$", (folder / "Dockerfile").read_text("utf-8", "replace")):
            return found[1]
    return None


def _quoted(text: str) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", " ".join(text.split())) + '"'


def _variables(required_cuda: str) -> dict[str, str]:
    activated = activation.variables(IMAGE_PREFIX, {"PATH": f"{_DRIVER}/bin:$PATH"})
    return {
        **{name: f'"{value}"' for name, value in activated.items() if value is not None},
        # Also takes an nvidia/cuda image's own toolkit off the search path.
        "LD_LIBRARY_PATH": f'"{_DRIVER}/lib:{_DRIVER}/lib64:{IMAGE_RDMA}/lib"',
        "NVIDIA_VISIBLE_DEVICES": '"all"',
        "NVIDIA_DRIVER_CAPABILITIES": '"compute,utility"',
        "NVIDIA_REQUIRE_CUDA": _quoted(required_cuda),
    }


def dockerfile(lock: Lock | None = None, base: str | None = None) -> str:
    """Without a lock, the Dockerfile locks the stack that its STACK argument names, in its own first stage."""
    base_labels = {labels.TITLE: _quoted("envbuilder CUDA base")}
    own = {labels.TITLE: _quoted("envbuilder stack")}
    if lock:
        stack = lock.stack
        base_labels[labels.DESCRIPTION] = _quoted(
            f"CUDA {stack.cuda}, Python {stack.python}, gcc {stack.gcc}"
        )
        base_labels[labels.CUDA_BASE] = _quoted(layers.base_tag(lock))
        texts = {labels.DESCRIPTION: summary(stack), labels.VERSION: stack.id, labels.STACK: stack.id}
        texts |= {labels.LOCK_DIGEST: lock.digest, labels.CPU: lock.ops.cpu}
        own |= {name: _quoted(text) for name, text in texts.items()}
    else:
        own |= dict.fromkeys((labels.VERSION, labels.STACK), '"${STACK}"')
    return render(
        "image/Dockerfile.j2",
        summary=lock and " ".join(summary(lock.stack).split()),
        any_stack=not lock,
        base=check_reference(base or default_base()),
        prefix=IMAGE_PREFIX,
        folder=FOLDER,
        variables=_variables(f"cuda>={lock.stack.cuda.partition('.')[0]}.0" if lock else ""),
        base_labels=base_labels,
        labels={**own, labels.OS_NAME: '"${BASE}"'},
    )


def _scripts() -> dict[str, Path]:
    installer = sorted([*PACKAGE.glob("inside/*.py"), *PACKAGE.glob("inside/build/*.py")])
    scripts = {f"{FOLDER}/{path.relative_to(PACKAGE).as_posix()}": path for path in installer}
    return {f"{FOLDER}/tools.sh": templates_dir() / "image/tools.sh", **scripts}


def rendered_names() -> tuple[str, ...]:
    return ("Dockerfile", ".dockerignore", f"{FOLDER}/plans.json", *_scripts())


def rendered(lock: Lock, base: str | None = None) -> dict[str, str]:
    """Each file's text by its path in the folder. Any of them can take a last line of `#` comment."""
    return {
        "Dockerfile": dockerfile(lock, base),
        ".dockerignore": f"*\n!conda-lock.yml\n!{FOLDER}\n",
        f"{FOLDER}/plans.json": json.dumps(layers.plans(lock), indent=1) + "\n",
        **{name: path.read_text("utf-8") for name, path in _scripts().items()},
    }
