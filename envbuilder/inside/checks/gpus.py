"""Which GPUs the checks run on, and how many checks at a time. It asks the driver, and needs no torch."""

from __future__ import annotations

import ctypes
import os
import shutil
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from .context import Details

_MOST_CHECKS = 4
GPU_BYTES = 3 << 30  # for one rank: its context, the libraries' kernels and their workspaces
_HOST_BYTES = 2 << 30  # for one rank, which imports DeepSpeed and starts CUDA for itself
_SHARED_BYTES = 48 << 20  # for one check: two ranks, each with two NCCL communicators of up to 10 MB
_COMPUTE_MODE, _BUS, _DEVICE, _DOMAIN, _MAJOR, _MINOR = 20, 33, 34, 50, 75, 76  # CUdevice_attribute


class Device(NamedTuple):
    number: int  # as CUDA counts
    capability: str
    address: tuple[int, ...]  # on the PCI bus. The MIG slices of one GPU share it.
    free: int
    exclusive: bool


def _free_by_nvml(identity: bytes) -> int | None:
    """It needs no context, whose hundreds of megabytes could be the end of someone's job on a full GPU."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free, used
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(bytes=identity)}".encode(), ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    )
    return None if failed else int(memory[1])


def _devices() -> list[Device]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int()
        if error := function(ctypes.byref(answer), *arguments):
            raise OSError(f"CUDA error {error}")
        return answer.value

    def free_in_context(device: int) -> int:
        """0 where not even a context fits, or another process has the GPU to itself."""
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
            cuda.cuCtxSetCurrent(context)
            cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            cuda.cuDevicePrimaryCtxRelease_v2(device)
        return free.value

    def describe(number: int) -> Device:
        device = ask(cuda.cuDeviceGet, number)
        major, minor, mode, *address = (
            ask(cuda.cuDeviceGetAttribute, attribute, device)
            for attribute in (_MAJOR, _MINOR, _COMPUTE_MODE, _DOMAIN, _BUS, _DEVICE)
        )
        identity = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid_v2(identity, device)
        free = None if mode else _free_by_nvml(identity.raw)  # which knows no MIG slice by that name
        free = free_in_context(device) if free is None else free
        return Device(number, f"{major}.{minor}", tuple(address), free, bool(mode))

    cuda.cuInit(0)
    return [describe(number) for number in range(ask(cuda.cuDeviceGetCount))]


def choose(devices: Sequence[Device]) -> list[Device]:
    """One or two that have room, of two kinds if there are two. NCCL refuses two slices of one GPU."""
    ranked = sorted(devices, key=lambda device: -min(device.free // GPU_BYTES, _MOST_CHECKS))
    first = ranked[0] if ranked[0].free >= GPU_BYTES else max(ranked, key=lambda device: device.free)
    room = min(GPU_BYTES, first.free * 0.9)  # two small GPUs are still two
    others = [device for device in ranked if device.address != first.address and device.free > room]
    return [first, *sorted(others, key=lambda device: device.capability == first.capability)[:1]]


def shared_memory() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def shared_memory_note(gpu_count: int) -> str | None:
    if gpu_count < 2 or (free := shared_memory()) >= _MOST_CHECKS * _SHARED_BYTES:
        return None
    return (
        f"/dev/shm has {free >> 20} MiB free. The checks will take turns, but training on several GPUs may run out "
        "of it. Give a container more with --shm-size=8g or --ipc=host."
    )


def survey(host_bytes: int) -> Details:
    """Call it in a child: a process that has started CUDA cannot fork one that uses it."""
    devices = _devices()
    chosen = choose(devices)
    ordered = [*chosen, *(device for device in devices if device not in chosen)]
    free, ranks = min(device.free for device in chosen), len(chosen)
    limits = (_MOST_CHECKS, free // GPU_BYTES, host_bytes // (ranks * _HOST_BYTES))
    # In the user's own spelling, so that whatever cannot read UUIDs fails here as it would in training.
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in shown.split(",")] if shown else list(map(str, range(len(devices))))
    return {
        "capabilities": [device.capability for device in ordered],
        "world_size": ranks,
        "free": free,
        "slots": 1 if any(device.exclusive for device in chosen) else max(1, min(limits)),
        "distributed_slots": max(1, shared_memory() // _SHARED_BYTES) if ranks > 1 else _MOST_CHECKS,
        "visible": ",".join(names[device.number] for device in ordered) if ordered != devices else None,
    }
