"""Packages that bring GPU kernels. Each loads and holds code for the targets; on a GPU it runs against plain torch."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import torch
from torch.nn import functional

from . import binaries, compilers, device, toolchain
from .context import Context, Details, compare, require
from .identity import installed_packages

_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2}  # float32 may run as TF32


def agree(
    context: Context,
    what: str,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    shapes: Sequence[tuple[int, ...]],
    dtype: Any = torch.float32,
    *,
    backward: bool = True,
) -> Details:
    """The result and every gradient, against float32 on the CPU."""
    here, generator = device.start(context), torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    ours = [one.to(here, copy=True).requires_grad_(backward) for one in inputs]
    plain = [one.to(torch.float32, copy=True).requires_grad_(backward) for one in inputs]
    result, expected = kernel(*ours), reference(*plain)
    errors = [compare(what, result, expected, _TOLERANCE[dtype])]
    if backward:
        weights = torch.randn(expected.shape, generator=generator)
        result.backward(weights.to(result, copy=True))
        expected.backward(weights)
        for place, one in enumerate(ours):
            errors.append(compare(f"{what}'s backward pass", one.grad, plain[place].grad, _TOLERANCE[dtype]))
    return {"error": max(errors)}


def _attention(context: Context, what: str, kernel: Callable[..., Any]) -> Details:
    def reference(*parts: Any) -> Any:  # batch, position, head, width
        query, key, value = (part.transpose(1, 2) for part in parts)
        return ((query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value).transpose(1, 2)

    return agree(context, what, kernel, reference, [(2, 128, 4, 64)] * 3, torch.float16)


def flash_attn(context: Context) -> Details:
    found = binaries.load(context, "flash-attn", "flash_attn*_cuda*")
    from flash_attn import flash_attn_func

    return {**found, **(_attention(context, "flash-attn", flash_attn_func) if context.on_gpu else {})}


def xformers(context: Context) -> Details:
    has_library = binaries.libraries(metadata.distribution("xformers"))  # the later releases are Python alone
    found = binaries.load(context, "xformers", "xformers/_C.*", share=0.5) if has_library else {}
    from xformers.ops import memory_efficient_attention as kernel

    return {**found, **(_attention(context, "xformers", kernel) if context.on_gpu else {})}


def causal_conv1d(context: Context) -> Details:
    found = binaries.load(context, "causal-conv1d", "causal_conv1d_cuda*")
    from causal_conv1d import causal_conv1d_fn

    def reference(x: Any, weight: Any, bias: Any) -> Any:
        return functional.conv1d(functional.pad(x, (3, 0)), weight[:, None], bias, groups=len(bias))

    if context.on_gpu:
        found.update(
            agree(context, "causal-conv1d", causal_conv1d_fn, reference, [(2, 64, 128), (64, 4), (64,)])
        )
    return found


def mamba_ssm(context: Context) -> Details:
    found = binaries.load(context, "mamba-ssm", "selective_scan_cuda*")
    if not context.on_gpu:
        return found  # importing it asks triton for a GPU
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, selective_scan_ref

    def stable(scan: Callable[..., Any]) -> Callable[..., Any]:
        return lambda u, delta, a, b, c: scan(u, delta.sigmoid(), -a.exp(), b, c)

    shapes = [(2, 16, 64), (2, 16, 64), (16, 8), (2, 8, 64), (2, 8, 64)]
    return {
        **found,
        **agree(context, "mamba-ssm", stable(selective_scan_fn), stable(selective_scan_ref), shapes),
    }


def liger_kernel(context: Context) -> Details:
    """It has no library: triton compiles its kernels at first use."""
    if importlib.util.find_spec("transformers"):
        importlib.import_module("liger_kernel.transformers.monkey_patch")
    from liger_kernel.ops import swiglu

    if context.on_gpu:
        kernel = swiglu.LigerSiLUMulFunction.apply
        return agree(context, "liger-kernel", kernel, lambda a, b: functional.silu(a) * b, [(2, 8, 256)] * 2)
    kernel = swiglu._swiglu_forward_kernel
    constants = {name: 256 for place, name in enumerate(kernel.arg_names) if place in kernel.constexprs}
    signature = {n: "*fp32" if n.endswith("_ptr") else "i32" for n in kernel.arg_names if n not in constants}
    return compilers.cubins(context, kernel, signature, constants)


def transformer_engine(context: Context) -> Details:
    if not context.on_gpu:
        toolchain.load_driver_stub()
    import transformer_engine.pytorch as engine  # it opens its libraries in the order that they need

    core = [name for name in installed_packages() if name.startswith("transformer-engine-cu")]
    name = core[0] if core else "transformer-engine"
    found = binaries.load(context, name, "*/libtransformer_engine.so", share=0.5)
    if context.on_gpu:
        layer = engine.Linear(64, 64, bias=False, device=device.start(context))
        weight = layer.weight.detach().cpu()
        found.update(agree(context, "transformer-engine", layer, lambda x: x @ weight.T, [(32, 64)]))
    return found


def vllm(context: Context) -> Details:
    # Many of its sources are built for one kind of GPU only.
    found = binaries.load(context, "vllm", "vllm/_C.*", "vllm/_C_stable*", share=0.2)
    from vllm import LLM, SamplingParams  # they load lazily, with most of what it depends on

    require(callable(LLM) and SamplingParams(max_tokens=3).max_tokens == 3, "vllm has no engine")

    def kernel(x: Any, weight: Any) -> Any:
        torch.ops._C.rms_norm(out := torch.empty_like(x), x, weight, 1e-6)
        return out

    def reference(x: Any, weight: Any) -> Any:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    if context.on_gpu:
        found.update(agree(context, "vllm", kernel, reference, [(8, 256), (256,)], backward=False))
    return found


def torchvision(context: Context) -> Details:
    found = binaries.load(context, "torchvision", "torchvision/_C*")
    from torchvision.ops import deform_conv2d, nms

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], device=device.start(context))
    kept = nms(boxes, boxes.new_tensor([0.8, 0.9, 0.7]), 0.5).tolist()
    require(kept == [1, 2], f"torchvision's nms keeps the boxes {kept}, not [1, 2]")

    def kernel(x: Any, weight: Any) -> Any:  # with no offsets it is a plain convolution
        return deform_conv2d(x, x.new_zeros(1, 18, 6, 6), weight)

    return {**found, **agree(context, "torchvision", kernel, functional.conv2d, [(1, 4, 8, 8), (4, 4, 3, 3)])}
