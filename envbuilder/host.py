"""What this machine offers to this process: GPUs, driver, cores, memory."""

import contextlib
import ctypes
import errno
import math
import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from envbuilder.inside.arch import MACHINE, PLATFORM
from envbuilder.support import process
from envbuilder.support.errors import BadInput

if TYPE_CHECKING:
    from envbuilder.certificate.model import Machine
    from envbuilder.support.stack import Hardware

ROOT = Path("/")
_WSL_DRIVER = "usr/lib/wsl/lib"  # not on the PATH of ssh, sudo or a service
_SMI_SECONDS = 30  # without persistence mode, a node with eight GPUs takes a while to answer


class _Device(NamedTuple):
    name: str
    capability: str  # empty where the driver does not give it
    driver: str
    uuid: str


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _smi(*arguments: str) -> process.Finished | None:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=ROOT / _WSL_DRIVER)
    return process.run([program, *arguments], timeout=_SMI_SECONDS) if program else None


def _from_smi() -> list[_Device]:
    answer = _smi("--query-gpu=name,compute_cap,driver_version,uuid", "--format=csv,noheader")
    lines = re.findall(
        r"(?m)^(.+?), *(?:(\d+\.\d+)|\[?[A-Z][^,]*), *(\d[\d.]*)(?:, *(\S+))? *$",
        answer.output if answer else "",
    )
    return [_Device(*line) for line in lines]


def _from_nvml() -> list[_Device]:
    """For a container without nvidia-smi, or a driver whose nvidia-smi has no compute_cap."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    devices = []
    count, handle, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name, driver, uuid = (ctypes.create_string_buffer(96) for _ in range(3))
    nvml.nvmlSystemGetDriverVersion(driver, len(driver))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlDeviceGetName(handle, name, len(name))
            or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
        ):
            capability = f"{major.value}.{minor.value}"
            devices.append(
                _Device(name.value.decode(), capability, driver.value.decode(), uuid.value.decode())
            )
    nvml.nvmlShutdown()
    return devices


def _selection() -> list[str] | None:
    """CUDA_VISIBLE_DEVICES as CUDA reads it: up to the first entry that names no device."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return None
    entries = []
    for entry in map(str.strip, text.split(",")):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", entry):
            break
        entries.append(entry)
    return entries


def _visible_devices() -> list[_Device]:
    selection = _selection()
    if selection == []:
        return []
    devices = _from_smi()
    if not devices or not all(device.capability for device in devices):
        devices = max(_from_nvml(), devices, key=len)
    if selection is None:
        return devices
    # CUDA numbers unlike GPUs by speed and nvidia-smi by bus, so a number is only a sure guide in bus order.
    numbered = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({d.name for d in devices}) == 1
    chosen = [
        device
        for index, device in enumerate(devices)
        if any((numbered and entry == str(index)) or device.uuid.startswith(entry) for entry in selection)
    ]
    return chosen or devices


def _by_name(name: str) -> str:
    from envbuilder.matrix import load_matrix

    try:
        return load_matrix().parse_gpu(name).capability
    except BadInput:
        return ""


def hardware() -> "Hardware":
    """The GPUs that this process may use, their driver, and glibc."""
    from envbuilder.support.stack import Gpu, Hardware

    devices = _visible_devices()
    gpus = [
        Gpu(name=device.name, capability=device.capability or _by_name(device.name)) for device in devices
    ]
    unreadable = next((gpu.name for gpu in gpus if not gpu.capability), None)
    if not devices and _selection() != [] and gpu_present():
        unreadable = "GPU"
    glibc = None
    with contextlib.suppress(AttributeError, OSError, ValueError):
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ") or None
    return Hardware(
        gpus=tuple(gpu for gpu in gpus if gpu.capability),
        driver=(devices[0].driver or None) if devices else None,
        glibc=glibc,
        unreadable=unreadable,
        foreign_cpu=platform.system() == "Linux" and platform.machine() != MACHINE,
    )


def describe(found: "Hardware") -> "Machine":
    """This machine as a certificate records it, given its `hardware()`."""
    from envbuilder.certificate.model import Machine

    present = bool(found.gpus) or gpu_present()
    known = found.model_dump(include={"gpus", "driver", "glibc"})
    return Machine(**known, gpu_present=present, cpu=cpu_name(), kernel=platform.release())


def conda_platform() -> str:
    system, machine = platform.system().lower(), platform.machine()
    return PLATFORM if (system, machine) == ("linux", MACHINE) else f"{system}-{machine}"


def _opens(device: Path) -> bool:
    try:
        os.close(os.open(device, os.O_RDONLY))
    except (PermissionError, FileNotFoundError):
        return False  # a cgroup keeps it for another job
    except OSError as error:
        return error.errno == errno.EIO  # the GPU is there, and its driver cannot start it
    return True


def gpu_present() -> bool:
    """Whether this process has an NVIDIA GPU, working or not.

    One that Slurm or a cgroup keeps for another job does not count. One that a stray CUDA_VISIBLE_DEVICES
    hides does: training would fall to the CPU there, and the checks must say so.
    """
    if _selection() == [] and "SLURM_JOB_ID" in os.environ:
        return False
    if _from_smi() or _from_nvml() or any(map(_opens, (ROOT / "dev").glob("nvidia[0-9]*"))):
        return True
    if os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS"):
        return True
    answer = _smi("-L")
    if answer is None or "No devices" in answer.output:
        return False
    if answer.timed_out or re.search(
        r"(?m)^GPU \d|version mismatch|Unknown Error|device handle", answer.output
    ):
        return True
    # A login node has nvidia-smi and no GPU. A node whose kernel module is gone has both.
    return not answer.ok and any(
        _read(device / "vendor").strip() == "0x10de" and _read(device / "class").startswith("0x03")
        for device in (ROOT / "sys/bus/pci/devices").glob("*")
    )


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in both versions of the hierarchy."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            top = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (top / folder for folder in (group, *group.parents))


def _number(text: str | None) -> int | None:
    text = (text or "").strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def cores() -> int:
    """The cores that affinity, cgroup quotas and Slurm leave to this process."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        both = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        quota, period = map(_number, [*both.split(), "", ""][:2])
        if quota and period:
            limits.append(math.ceil(quota / period))
    if slurm := _number(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")):
        limits.append(slurm)
    return min(limits)


def memory_bytes() -> int:
    """The memory that is free to use, within cgroup and Slurm limits."""
    available = re.search(r"MemAvailable: *(\d+) kB", _read(ROOT / "proc/meminfo"))
    limits = [
        int(available[1]) << 10 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ]
    for group in _cgroups("memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits += filter(None, (_number(_read(group / name)) for name in names))
    if mebibytes := _number(os.environ.get("SLURM_MEM_PER_NODE")):
        limits.append(mebibytes << 20)
    elif mebibytes := _number(os.environ.get("SLURM_MEM_PER_CPU")):
        limits.append(mebibytes * cores() << 20)
    return min(limits)


def _cpu_field(name: str) -> str:
    match = re.search(rf"(?m)^{name}\s*: *(.*)$", _read(ROOT / "proc/cpuinfo"))
    return match[1].strip() if match else ""


def cpu_name() -> str:
    return _cpu_field("model name") or platform.machine()


def cpu_flags() -> frozenset[str]:
    return frozenset(_cpu_field("(?:flags|Features)").split())
