import os

import pytest

from envbuilder import host
from envbuilder.matrix import Hardware, Request, load_matrix
from envbuilder.support.errors import Refused, Unavailable

TWO_GPUS = "NVIDIA H100 80GB HBM3, 9.0, 580.95.05, GPU-aa\nTesla T4, 7.5, 580.95.05, GPU-bb"
NO_DRIVER = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."


@pytest.fixture
def put(tmp_path, monkeypatch):
    """An empty machine, and a way to put files on it."""
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(host, "_from_nvml", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("CUDA_", "SLURM_"))]:
        monkeypatch.delenv(name)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    return write


def smi(put, text, code=0):
    put("nvidia-smi", f"#!/bin/sh\necho '{text}'\nexit {code}\n")


def test_no_gpu(put):
    assert (host.hardware().gpus, host.hardware().driver, host.gpu_present()) == ((), None, False)


@pytest.mark.parametrize(
    ("environment", "seen"),
    [
        ({}, ["9.0", "7.5"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, []),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bb"}, ["7.5"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["9.0", "7.5"]),
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["7.5"]),
    ],
)
def test_visible_gpus(put, monkeypatch, environment, seen):
    smi(put, TWO_GPUS)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    hardware = host.hardware()
    assert [gpu.capability for gpu in hardware.gpus] == seen
    assert hardware.driver == ("580.95.05" if seen else None)
    assert host.gpu_present()  # a hidden GPU is a fault, unless Slurm hid it
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert host.gpu_present() == bool(seen)


@pytest.mark.parametrize(
    ("said", "files", "present"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", {}, True),
        (NO_DRIVER, {}, False),
        (NO_DRIVER, {"dev/nvidia0": ""}, True),
        (
            NO_DRIVER,
            {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"},
            True,
        ),
        ("No devices were found", {"dev/nvidiactl": ""}, False),
    ],
)
def test_a_broken_driver_is_not_a_missing_gpu(put, said, files, present):
    smi(put, said, 9)
    for name, text in files.items():
        put(name, text)
    assert (host.hardware().gpus, host.gpu_present()) == ((), present)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/cpu.max": "350000 100000\n",
            "sys/fs/cgroup/job/memory.max": f"{2 << 30}\n",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/hidden\n2:memory:/job\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{2 << 30}\n",
        },
    ],
)
def test_cgroup_and_slurm_limits(put, monkeypatch, files):
    put("proc/meminfo", f"MemAvailable:   {8 << 20} kB\n")
    assert (host.cores(), host.memory_bytes()) == (64, 8 << 30)
    for name, text in files.items():
        put(name, text)
    assert (host.cores(), host.memory_bytes()) == (4, 2 << 30)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "512")
    assert (host.cores(), host.memory_bytes()) == (2, 1 << 30)


def test_cpu(put):
    put("proc/cpuinfo", "model\t\t: 85\nmodel name\t: Some CPU\nflags\t\t: avx2 fma\n")
    assert (host.cpu_name(), host.cpu_flags()) == ("Some CPU", {"avx2", "fma"})


@pytest.mark.parametrize("unknown", ["[N/A]", "N/A", "[Unknown Error]"])
def test_a_capability_that_cannot_be_read_comes_from_the_name(put, unknown):
    smi(put, f"NVIDIA GeForce RTX 5090, {unknown}, 580.95.05, GPU-aa\n{TWO_GPUS}")
    assert [gpu.capability for gpu in host.hardware().gpus] == ["12.0", "9.0", "7.5"]
    assert not load_matrix().check(Request(torch="2.4"), host.hardware()).ok


@pytest.mark.parametrize(
    ("said", "code"),
    [
        (f"NVIDIA Graphics Device, [N/A], 580.95.05, GPU-cc\n{TWO_GPUS}", 0),
        ("Failed to initialize NVML: Driver/library version mismatch", 18),
    ],
)
def test_an_unknown_gpu_is_never_a_yes(put, said, code):
    smi(put, said, code)
    with pytest.raises(Unavailable, match="cannot be read"):
        load_matrix().check(Request(torch="2.4"), host.hardware())
    assert load_matrix().check(Request(torch="2.4", gpus=["h100"]), host.hardware()).ok


def test_wsl_keeps_nvidia_smi_off_the_path(put):
    put("dev/dxg", "")
    assert not host.gpu_present()  # any maker's GPU gives that device
    put("usr/lib/wsl/lib/nvidia-smi", "#!/bin/sh\necho 'NVIDIA GeForce RTX 4090, 8.9, 560.94, GPU-aa'")
    assert [gpu.capability for gpu in host.hardware().gpus] == ["8.9"]
    assert host.gpu_present()


@pytest.mark.parametrize(
    ("name", "capability"),
    {
        "NVIDIA A800-SXM4-80GB": "8.0",
        "NVIDIA H800 PCIe": "9.0",
        "NVIDIA H20-3e": "9.0",
        "l20": "8.9",
        "NVIDIA L2": "8.9",
        "NVIDIA GeForce RTX 4090 D": "8.9",
        "5090D": "12.0",
        "NVIDIA RTX 6000D": "12.0",
        "NVIDIA RTX 5880 Ada Generation": "8.9",
        "p5000": "6.1",
    }.items(),
)
def test_names_of_what_is_sold(name, capability):
    assert load_matrix().capabilities(Request(gpus=[name])) == (capability,)


@pytest.mark.parametrize(
    "name", ["NVIDIA GH200 480GB", "gb200", "GB300", "DGX Spark", "Jetson AGX Orin", "12.1"]
)
def test_a_gpu_that_comes_with_an_arm_host_is_a_no(name):
    verdict = load_matrix().check(Request(gpus=["h100", name]), Hardware())
    assert (verdict.ok, verdict.nearest) == (False, None)
    assert "not supported: x86-64 only" in verdict.problems[0].message
    with pytest.raises(Refused, match="not supported: x86-64 only"):
        load_matrix().select(Request(gpus=[name]), Hardware())


def test_any_gpu_in_an_arm_host_is_a_no(put, monkeypatch):
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    assert load_matrix().check(Request(), host.hardware()).ok  # a laptop may lock for a cluster
    smi(put, TWO_GPUS)
    assert not load_matrix().check(Request(), host.hardware()).ok
