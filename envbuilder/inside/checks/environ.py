"""The variables that checks run under, whatever the caller's shell, scheduler or image set."""

from __future__ import annotations

import importlib.util
import os
import socket
import sys
import tempfile
from pathlib import Path

# Each of these can switch a check off, move it to another device, or join it to someone's running job.
_DROPPED_PREFIXES = (
    *("DS_", "DEEPSPEED_", "ACCELERATE_", "TRITON_", "TORCH", "PYTORCH_JIT", "PYTORCH_NVML_", "CUDA_FORCE_"),
    *("SLURM", "OMPI_", "PMI_", "PMIX_", "MPI_", "MV2_", "PET_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_"),
    *("CROSS_", "AZUREML_", "SM_TRAINING_", "DLTS_", "NCCL_COMM_ID", "NCCL_SOCKET_", "GLOO_"),
)
_DROPPED = {"RANK", "NODE_RANK", "WORLD_SIZE"}
# These say where things are.
_KEPT = {"TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TORCH_HOME"}
_CACHES = (
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("TRITON_CACHE_DIR", "TRITON_HOME", "CUDA_CACHE_PATH", "TMPDIR"),
)


def clean(device: str) -> None:
    for name in list(os.environ):
        if name not in _KEPT and (name in _DROPPED or name.startswith(_DROPPED_PREFIXES)):
            del os.environ[name]
    os.environ.update(
        PYTHONFAULTHANDLER="1",
        PYTHONUNBUFFERED="1",
        NVIDIA_TF32_OVERRIDE="0",  # fp32 is compared at fp32's precision
        OMP_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if device == "cpu":  # on a GPU, DeepSpeed has to find it by itself
        os.environ["DS_ACCELERATOR"] = "cpu"
        if _needs_intels_libraries():
            stand_ins = str(Path(__file__).with_name("stand_ins"))
            sys.path.append(stand_ins)
            os.environ["PYTHONPATH"] = os.pathsep.join(
                filter(None, (os.environ.get("PYTHONPATH"), stand_ins))
            )


def _needs_intels_libraries() -> bool:
    """Whether this DeepSpeed's CPU accelerator imports them unconditionally."""
    found = importlib.util.find_spec("deepspeed")
    source = Path(found.origin if found and found.origin else "").parent / "accelerator/cpu_accelerator.py"
    return source.is_file() and b"\nimport oneccl_bindings_for_pytorch" in source.read_bytes()


def private_caches(folder: Path) -> None:
    for name in _CACHES:
        (folder / name.lower()).mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(folder / name.lower())
    tempfile.tempdir = None


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def become_rank(rank: int, world_size: int) -> None:
    """LOCAL_SIZE also keeps DeepSpeed's CPU accelerator from asking numactl."""
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(world_size)))


def offline(folder: Path) -> None:
    """For Hugging Face's libraries, before their import: no network, no telemetry, and none of the user's files."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "DIFFUSERS_", "USE_")):
            del os.environ[name]
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    os.environ.update(dict.fromkeys(switches, "1"), HF_HOME=str(folder / "huggingface"))


def one_gpu() -> None:
    """Before CUDA starts. A Trainer with no launcher would spread its batch over every GPU that it sees."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
