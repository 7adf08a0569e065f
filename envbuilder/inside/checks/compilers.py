"""triton and torch.compile."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from . import device, toolchain
from .context import Context, Details, compare, require
from .machine_code import targets

_SIGNATURE = {"source": "*fp32", "result": "*fp32", "width": "i32"}
_BLOCK = 256


def _offer_driver_stub(context: Context) -> None:
    """triton 2 links and loads a helper against libcuda even to compile, and then calls nothing in it."""
    import triton
    from triton.common import build

    toolchain.load_driver_stub()
    if (
        not context.lock
    ):  # a made environment has to find one to link with by itself, as it must on a GPU host
        build.libcuda_dirs = lambda: [str(toolchain.driver_stub().parent)]
    if triton.__version__.startswith("2.3."):  # it asks the GPU's driver which of its own files is the binary
        triton.runtime.driver.binary_ext = "cubin"


def _compile(kernel: Any, signature: dict[str, str], constants: dict[str, int], capability: int) -> Any:
    """The call has had five shapes."""
    import triton

    place = kernel.arg_names.index
    by_place = {place(name): kind for name, kind in signature.items()}
    constants_by_place = {place(name): value for name, value in constants.items()}
    release = tuple(map(int, triton.__version__.split(".")[:2]))
    if not hasattr(triton.compiler, "ASTSource"):
        return triton.compile(kernel, signature=by_place, constants=constants_by_place, cc=capability)
    source = triton.compiler.ASTSource
    if "constexprs" in inspect.signature(source).parameters:
        program = source(
            kernel, {name: signature.get(name, "constexpr") for name in kernel.arg_names}, constants
        )
    elif release >= (3, 2):
        program = source(kernel, signature, constants)
    else:
        program = source(kernel, by_place, constants_by_place)
    if release < (3, 0):
        return triton.compile(program, target=("cuda", capability))
    from triton.backends.compiler import GPUTarget

    return triton.compile(program, target=GPUTarget("cuda", capability, 32))


def cubins(context: Context, kernel: Any, signature: dict[str, str], constants: dict[str, int]) -> Details:
    """Compile a triton kernel for each target."""
    import triton

    wanted = targets(context)
    if context.on_gpu:
        device.start(context)
    elif triton.__version__.startswith("2."):
        _offer_driver_stub(context)
    sizes = {}
    for target in wanted:
        number = target.replace(".", "")
        made = _compile(kernel, signature, constants, int(number)).asm
        require(
            made["cubin"][:4] == b"\x7fELF" and f".target sm_{number}" in made["ptx"],
            f"triton made no cubin for compute capability {target}",
        )
        sizes[target] = len(made["cubin"])
    _require_new(context, "*.cubin", "triton")
    return {"targets": wanted, "cubin_bytes": sizes}


def triton_cubin(context: Context) -> Details:
    from .triton_source import softmax

    return cubins(context, softmax, _SIGNATURE, {"BLOCK": _BLOCK})


def _require_new(context: Context, pattern: str, what: str) -> None:
    """The caches were empty, so a binary in them shows that no interpreter or eager fallback did the work."""
    require(any(context.work.rglob(pattern)), f"{what} ran without compiling anything")


def triton_kernel(context: Context) -> Details:
    here = device.start(context)
    from .triton_source import softmax

    torch.manual_seed(0)
    source = torch.randn(37, 201)
    result = torch.zeros_like(source, device=here)
    softmax[(len(source),)](source.to(here), result, source.shape[1], BLOCK=_BLOCK)
    error = compare("a triton softmax", result, source.double().softmax(1), 1e-4)
    _require_new(context, "*.cubin", "triton")
    return {"errors": {"fp32": error}}


def torch_compile(context: Context) -> Details:
    here = device.start(context)
    import torch._dynamo

    def loss_of(weight: Any, inputs: Any) -> Any:
        return torch.nn.functional.gelu(inputs @ weight).square().mean()

    def step(function: Any, weight: Any, inputs: Any) -> tuple[Any, Any]:
        loss = function(weight.requires_grad_(), inputs)
        loss.backward()
        return loss, weight.grad

    torch._dynamo.config.suppress_errors = False
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 128) / 8, torch.randn(32, 64)
    expected = step(loss_of, weight.double(), inputs.double())
    actual = step(torch.compile(loss_of, fullgraph=True), weight.to(here), inputs.to(here))
    errors = {
        name: compare(f"the {name} under torch.compile", actual[number], expected[number], 1e-3)
        for number, name in enumerate(("loss", "gradient"))
    }
    _require_new(context, "*.cubin" if context.on_gpu else "*.so", "torch.compile")
    return {"errors": errors}
