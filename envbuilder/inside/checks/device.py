"""torch can use the device, and its basic kernels match a float64 reference."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .context import Context, Details, Failure, compare, require

# A few times each format's rounding step. TF32 is switched off: it would miss the first.
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def require_cuda_build() -> None:
    message = f"Torch not compiled with CUDA enabled: {torch.__version__} is not a CUDA build"
    require(torch.version.cuda, message, "Install a CUDA build of torch.")


def start(context: Context) -> Any:
    """This rank's device, ready for use."""
    if not context.on_gpu:
        return torch.device("cpu")
    require_cuda_build()
    index = int(os.environ.get("LOCAL_RANK", 0))
    try:
        torch.cuda.init()
        torch.cuda.set_device(index)
    except (RuntimeError, AssertionError) as error:
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = (
            ""
            if shown is None
            else f"CUDA_VISIBLE_DEVICES is {shown!r}. Unset it if it names no GPU of this host."
        )
        cause = " ".join(str(error).split())
        raise Failure(f"the host has a GPU that torch cannot use: {cause}", fix) from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # newer torch prefers another spelling
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", index)


def gpu(context: Context) -> Details:
    start(context)
    count = torch._C._cuda_getDeviceCount()  # device_count() asks NVML, which counts MIG instances otherwise
    shown = len(context.capabilities)
    require(count == shown, f"torch sees {count} GPUs, and the driver shows {shown}")
    tested = []
    for index in range(context.world_size):
        total = torch.arange(1, 101, device=f"cuda:{index}").sum()
        require(total.is_cuda and total.item() == 5050, f"GPU {index} gives wrong numbers: it cannot add")
        major, minor = torch.cuda.get_device_capability(index)
        tested.append({"name": torch.cuda.get_device_name(index), "capability": f"{major}.{minor}"})
    return {"tested": tested, "visible": count}


def _precisions(context: Context) -> list[str]:
    if not context.on_gpu:
        return ["fp32", "bf16"]  # older torch has no fp16 kernels for the CPU
    # is_bf16_supported() counts emulation.
    return ["fp32", "fp16", "bf16"][: 3 if torch.cuda.get_device_capability()[0] >= 8 else 2]


def _forward_and_backward(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    # Whole numbers, which every format holds exactly.
    weights = torch.randint(-2, 3, output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(weights.to(output))
    return [output, *(leaf.grad for leaf in leaves)]


def _match(
    context: Context,
    name: str,
    function: Callable[..., Any],
    shapes: Sequence[Sequence[int]],
    reference: Callable[..., Any] | None = None,
) -> Details:
    device = start(context)
    errors = {}
    for precision in _precisions(context):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(DTYPES[precision]) for shape in shapes]
        expected = _forward_and_backward(reference or function, [tensor.double() for tensor in inputs])
        actual = _forward_and_backward(function, [tensor.to(device) for tensor in inputs])
        ran_as = (actual[0].device.type, actual[0].dtype)
        require(ran_as == (context.device, DTYPES[precision]), f"{precision} {name} ran as {ran_as}")
        errors[precision] = max(
            compare(f"{precision} {name}", tensor, expected[number], _TOLERANCES[precision])
            for number, tensor in enumerate(actual)
        )
    return {"device": context.device, "errors": errors}


def matmul(context: Context) -> Details:
    # With a bias, the forward pass goes through cuBLASLt, and the backward pass through cuBLAS.
    return _match(context, "matmul", torch.nn.functional.linear, [(128, 256), (192, 256), (192,)])


def conv2d(context: Context) -> Details:
    require(not context.on_gpu or torch.backends.cudnn.is_available(), "torch has no cuDNN")
    return _match(context, "conv2d", torch.nn.functional.conv2d, [(2, 16, 18, 18), (32, 16, 3, 3)])


def attention(context: Context) -> Details:
    def fused(query: Any, key: Any, value: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    def plain(query: Any, key: Any, value: Any) -> Any:
        scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
        return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1) @ value

    return _match(context, "attention", fused, [(2, 2, 128, 64)] * 3, plain)


def cusolver(context: Context) -> Details:
    here = start(context)
    torch.manual_seed(0)
    half = torch.randn(64, 64)
    square = half @ half.T + 64 * torch.eye(64)  # well conditioned, so fp32's rounding is not magnified
    errors = {
        name: compare(f"cuSOLVER's {name}", function(square.to(here)), function(square.double()), 1e-4)
        for name, function in (("cholesky", torch.linalg.cholesky), ("eigenvalues", torch.linalg.eigvalsh))
    }
    return {"errors": errors}


def nvrtc(context: Context) -> Details:
    """torch ships no machine code for i0e: it compiles it at the first use, and its cache is empty."""
    values = torch.linspace(-20, 20, 1001)
    actual, expected = torch.special.i0e(values.to(start(context))), torch.special.i0e(values.double())
    return {"errors": {"fp32": compare("a kernel from NVRTC", actual, expected, _TOLERANCES["fp32"])}}


def pinned_memory(context: Context) -> Details:
    device = start(context)
    sent = torch.arange(1 << 22, dtype=torch.float32).pin_memory()
    back = torch.zeros(sent.shape, pin_memory=True)
    require(sent.is_pinned() and back.is_pinned(), "memory could not be pinned")
    back.copy_(sent.to(device, non_blocking=True), non_blocking=True)
    torch.cuda.synchronize()
    require(torch.equal(sent, back), "a copy through pinned memory gives wrong numbers")
    return {"bytes": 2 * sent.numel() * sent.element_size()}
