"""Every check: which function runs it, and how. levels.py says which ones are mandatory."""

from dataclasses import dataclass, field
from typing import Literal

from envbuilder.matrix.packages import load_packages

COMPILE_SECONDS = 1200
SCRIPT_SECONDS = 1800


@dataclass(frozen=True)
class CheckSpec:
    name: str
    function: str  # "module.function" in inside/checks/
    needs: Literal["python", "torch", "torch._dynamo", "deepspeed"]  # what is imported before the fork
    arguments: dict[str, object] = field(default_factory=dict)
    quick: bool = False  # neither compiles nor trains
    distributed: bool = False
    seconds: float = 300
    finalize: bool = False  # also shut the interpreter down in full, where clashing libraries crash
    package: str | None = None  # left out unless this is installed


def _zero(name: str, **arguments: object) -> CheckSpec:
    return CheckSpec(name, "training.zero", "deepspeed", arguments, distributed=True)


CHECKS = (
    CheckSpec("lock", "identity.lock", "python", quick=True, seconds=900),
    CheckSpec("packages", "identity.packages", "python", quick=True),
    CheckSpec("imports", "extras.imports", "torch._dynamo", quick=True, finalize=True, seconds=600),
    CheckSpec("extensions", "binaries.extensions", "torch", quick=True),
    CheckSpec("torch-build", "identity.torch_build", "torch", quick=True),
    CheckSpec("toolchain", "toolchain.found", "python", quick=True),
    CheckSpec("nvcc-version", "toolchain.nvcc_version", "deepspeed", quick=True),
    CheckSpec("libraries", "cuda_libraries.own_libraries", "torch._dynamo", quick=True),
    CheckSpec("gpu", "device.gpu", "torch", quick=True),
    CheckSpec("matmul", "device.matmul", "torch", quick=True),
    CheckSpec("conv2d", "device.conv2d", "torch", quick=True),
    CheckSpec("attention", "device.attention", "torch", quick=True),
    CheckSpec("cusolver", "device.cusolver", "torch", quick=True),
    CheckSpec("nvrtc", "device.nvrtc", "torch", quick=True),
    CheckSpec("pinned-memory", "device.pinned_memory", "torch", quick=True),
    CheckSpec("torch-code", "machine_code.torch_code", "torch", quick=True),
    CheckSpec("op-code", "machine_code.op_code", "python", quick=True),
    CheckSpec("nvcc-kernel", "toolchain.nvcc_kernel", "torch", seconds=COMPILE_SECONDS),
    CheckSpec("op-load", "ops.load_all", "deepspeed", quick=True),
    CheckSpec("cpu-adam", "ops.cpu_adam", "deepspeed", quick=True, finalize=True),
    CheckSpec("async-io", "ops.async_io", "deepspeed", quick=True),
    CheckSpec("fused-adam", "ops.fused_adam", "deepspeed", quick=True),
    CheckSpec("fused-adam-jit", "ops.fused_adam_jit", "deepspeed", seconds=COMPILE_SECONDS),
    CheckSpec("triton-cubin", "compilers.triton_cubin", "torch", seconds=COMPILE_SECONDS),
    CheckSpec("triton-kernel", "compilers.triton_kernel", "torch", seconds=COMPILE_SECONDS),
    CheckSpec("torch-compile", "compilers.torch_compile", "torch._dynamo", seconds=COMPILE_SECONDS),
    CheckSpec("bitsandbytes-library", "quantised.library", "torch._dynamo", quick=True),
    CheckSpec("bitsandbytes-nf4", "quantised.nf4", "torch._dynamo", quick=True),
    CheckSpec("bitsandbytes-int8", "quantised.int8", "torch._dynamo", quick=True),
    CheckSpec("bitsandbytes-adamw8bit", "quantised.adamw8bit", "torch._dynamo"),
    _zero("zero1", stage=1),
    _zero("zero2", stage=2, accumulation=2),
    _zero("zero3", stage=3),
    _zero("zero2-fp16", stage=2, precision="fp16"),
    _zero("zero2-bf16", stage=2, precision="bf16"),
    _zero("zero2-offload", stage=2, offload=True),
    _zero("zero2-adamw8bit", stage=2, eight_bit=True),
    CheckSpec("checkpoint", "training.checkpoint", "deepspeed", distributed=True),
    CheckSpec("collectives", "distributed.collectives", "torch", distributed=True),
    CheckSpec("ddp", "distributed.ddp", "torch._dynamo", distributed=True),
)


def package_checks() -> list[CheckSpec]:
    """Those of matrices/packages/."""
    packages = load_packages().items()
    return [
        CheckSpec(**check.model_dump(), package=name) for name, known in packages for check in known.checks
    ]
