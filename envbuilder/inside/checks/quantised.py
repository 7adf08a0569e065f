"""bitsandbytes, whose import succeeds whether or not its CUDA library loads."""

from __future__ import annotations

import ctypes
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from . import device, model
from .context import REMAKE, Context, Details, compare_by_norm, package_folder, require
from .machine_code import require_code, targets

_OTHER_RELEASE = "Install a bitsandbytes that was built for this CUDA and GPU: `envbuilder check` names one."


def cuda_library(context: Context) -> Path:
    """The file that bitsandbytes would choose on a GPU host, by its own rule."""
    device.require_cuda_build()
    folder = package_folder("bitsandbytes")
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    from bitsandbytes import cextension

    path = folder / f"libbitsandbytes_cuda{major}{minor}.so"
    if hasattr(cextension, "get_cuda_bnb_library_path"):
        capability = tuple(map(int, (context.capabilities or targets(context))[-1].split(".")))
        specs = cextension.CUDASpecs(
            highest_compute_capability=capability,
            cuda_version_string=f"{major}{minor}",
            cuda_version_tuple=(major, minor),
        )
        path = Path(cextension.get_cuda_bnb_library_path(specs))
    present = sorted(set(re.findall(r"_cuda(\d+)", " ".join(file.name for file in folder.glob("*.so")))))
    require(
        path.exists(),
        f"bitsandbytes {metadata.version('bitsandbytes')}: CUDA binary not found: {path.name} "
        f"(it has CUDA {', '.join(present) or 'none'})",
        REMAKE if context.lock else _OTHER_RELEASE,
    )
    return path


def _started(context: Context) -> Any:
    here = device.start(context)
    if context.on_gpu:
        path = cuda_library(context)
        from bitsandbytes import cextension

        ctypes.CDLL(str(path))  # to raise the loader's own error, which bitsandbytes only logs
        loaded = getattr(getattr(cextension.lib, "_lib", cextension.lib), "_name", None)
        require(
            isinstance(loaded, str) and Path(loaded).name.startswith("libbitsandbytes_cuda"),
            f"bitsandbytes was compiled without GPU support, or did not load {path.name}",
        )
    return here


def library(context: Context) -> Details:
    _started(context)
    path, wanted = cuda_library(context), targets(context)
    code = require_code("bitsandbytes", path, wanted, _OTHER_RELEASE, share=0.5)
    require(hasattr(ctypes.CDLL(str(path)), "get_context"), f"{path.name} has no CUDA entry points")
    return {"file": str(path), "targets": wanted, "code": code}


def _layer_errors(context: Context, layer: Any, stored_as: Any, tolerance: float) -> Details:
    here = _started(context)
    torch.manual_seed(0)
    weight = (torch.randn(layer.out_features, layer.in_features) / 16).half()
    layer.load_state_dict({"weight": weight})
    layer = layer.to(here)  # this is what quantises
    name = type(layer).__name__
    require(
        layer.weight.dtype == stored_as, f"{name} did not quantise its weight, which is {layer.weight.dtype}"
    )
    errors = {}
    for label, rows in (("vector", 1), ("batch", 32)):  # one row has a kernel of its own
        inputs = torch.randn(rows, layer.in_features).half()
        expected = inputs.double() @ weight.double().T
        with torch.no_grad():
            actual = layer(inputs.to(here)).cpu().double()
        errors[label] = compare_by_norm(name, actual, expected, tolerance)
        # Quantisation's noise averages out of this, to under 0.01, and would hide a wrong scale in the above.
        scale = float((actual * expected).sum() / expected.square().sum())
        require(
            abs(scale - 1) <= 0.04, f"{name} gives wrong numbers: they are {scale:.2f} times the right ones"
        )
    return {"errors": errors}


def nf4(context: Context) -> Details:
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(256, 512, bias=False, compute_dtype=torch.float16, quant_type="nf4")
    return _layer_errors(context, layer, torch.uint8, 0.15)  # NF4 itself loses about 0.09 of a normal weight


def int8(context: Context) -> Details:
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(256, 512, bias=False, has_fp16_weights=False)
    return _layer_errors(context, layer, torch.int8, 0.03)  # rounding both sides loses about 0.01


def optimizer(context: Context, parameters: Any) -> Any:
    from bitsandbytes.optim import AdamW8bit

    _started(context)
    return AdamW8bit(parameters, **model.ADAM)


def require_8bit_state(optimizer: Any) -> None:
    kinds = {state["state1"].dtype for state in optimizer.state.values() if "state1" in state}
    require(torch.uint8 in kinds, "AdamW8bit keeps no state in 8 bits")


def adamw8bit(context: Context) -> Details:
    here = _started(context)
    network = model.build().to(here)
    adamw = optimizer(context, network.parameters())
    losses = model.fit(network, adamw, lambda step: model.batch(step).to(here))
    require_8bit_state(adamw)
    trained = model.weights(network)
    return {**model.judge(losses, trained), "errors": model.match_reference(losses, trained, "8-bit")}
