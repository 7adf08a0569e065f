"""A stack and the hardware that it runs on, which the matrix, locks and certificates all speak of."""

import re
from collections.abc import Iterable
from typing import Literal

from envbuilder.inside.arch import PLATFORM
from envbuilder.support.record import Record

TorchSource = Literal["pypi", "pytorch"]


class Gpu(Record):
    name: str
    capability: str  # "9.0"


class Hardware(Record):
    """What a machine offers. None means unknown."""

    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    glibc: str | None = None
    unreadable: str | None = None  # a GPU that is there too, and whose capability is not known
    foreign_cpu: bool = False  # it runs Linux on a CPU that environments are not built for


class Stack(Record):
    """One row. Locks and certificates store it, so its fields are part of their formats."""

    id: str  # "torch2.4.1-cu121-cuda12.4-py3.11"; safe as a folder name and an image tag
    torch: str  # "2.4.1"
    torch_cuda: str  # "12.1": what torch was built for
    torch_source: TorchSource
    cuda: str  # "12.4": the toolkit
    python: str  # "3.11"
    gcc: str  # "12"
    deepspeed: str
    triton: str
    bitsandbytes: str
    numpy: str
    gpus: tuple[str, ...]  # the compute capabilities that ops are compiled for, ascending: ("8.0", "9.0")
    platform: str = PLATFORM


def serves(targets: Iterable[str], capability: str) -> bool:
    """Machine code for X.y runs on a GPU X.z when z is at least y."""
    device, *built = ([int(part) for part in re.findall(r"\d+", text)] for text in (capability, *targets))
    return any(target[:1] == device[:1] and target <= device for target in built)
