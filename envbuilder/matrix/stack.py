"""What a user asks for, and the whole stack that answers it."""

from typing import Literal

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


class Extras(Record):
    """A user's own packages, solved into the same lock as the stack."""

    wheels: tuple[str, ...] = ()  # PEP 508 requirements
    constraints: tuple[str, ...] = ()  # PEP 508, binding only if something needs the package
    conda: tuple[str, ...] = ()  # conda-forge match specs
    indexes: tuple[str, ...] = ()  # further package indexes, searched for extras only


class Request(Record):
    """The stack flags, as the user wrote them. Anything may be left out."""

    id: str | None = None
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    deepspeed: str | None = None
    triton: str | None = None
    bitsandbytes: str | None = None
    torch_source: TorchSource | None = None
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    extras: Extras = Extras()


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


class Specs(Record):
    """What the solvers are asked for, to get a Stack."""

    conda: tuple[str, ...]  # match specs: Python, pip, setuptools, wheel, the toolchain, libaio
    wheels: tuple[str, ...]  # PEP 508, besides torch and DeepSpeed: triton, bitsandbytes, ninja, cuRAND
    constraints: tuple[str, ...]  # PEP 508, hard limits: numpy<2, the torchvision that suits torch
    preferences: tuple[str, ...]  # name==version, kept unless an extra needs another: numpy
    as_of: str  # the matrix's date, "2026-12-31"
    glibc: str  # the oldest glibc that the environment must run on
