"""What each level demands.

A check set is frozen once released, because stored certificates are graded against it. To demand more, add
a set and raise CHECK_SET.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

Level = Literal["certified", "compiled", "failed", "none"]

CHECK_SET = 1
EARNED: tuple[Level, ...] = ("compiled", "certified")  # ascending


@dataclass(frozen=True)
class CheckSet:
    everywhere: tuple[str, ...]
    on_gpu: tuple[str, ...]
    with_lock: tuple[str, ...]
    with_bf16: tuple[str, ...]  # on the CPU, and on GPUs that have it natively
    with_accelerate: tuple[str, ...]


CHECK_SETS = {
    1: CheckSet(
        everywhere=(
            "packages",
            "imports",
            "torch-build",
            "toolchain",
            "nvcc-version",
            "libraries",
            "matmul",
            "conv2d",
            "attention",
            "torch-code",
            "op-code",
            "nvcc-kernel",
            "op-load",
            "cpu-adam",
            "async-io",
            "triton-cubin",
            "bitsandbytes-library",
            "zero1",
            "zero2",
            "zero3",
            "zero2-offload",
            "checkpoint",
            "collectives",
            "ddp",
        ),
        on_gpu=(
            "gpu",
            "pinned-memory",
            "fused-adam",
            "fused-adam-jit",
            "triton-kernel",
            "torch-compile",
            "bitsandbytes-nf4",
            "bitsandbytes-int8",
            "bitsandbytes-adamw8bit",
            "zero2-fp16",
            "zero2-adamw8bit",
        ),
        with_lock=("lock",),
        with_bf16=("zero2-bf16",),
        with_accelerate=("accelerate",),
    )
}


def mandatory(
    check_set: int, *, gpu: bool, locked: bool, capabilities: Sequence[str], packages: Collection[str]
) -> set[str]:
    """The checks that must pass, given the GPUs that were used and the packages that are installed."""
    chosen = CHECK_SETS[check_set]
    bf16 = all(int(capability.split(".")[0]) >= 8 for capability in capabilities)
    return {
        *chosen.everywhere,
        *(chosen.on_gpu if gpu else ()),
        *(chosen.with_lock if locked else ()),
        *(chosen.with_bf16 if bf16 else ()),
        *(chosen.with_accelerate if "accelerate" in packages else ()),
    }
