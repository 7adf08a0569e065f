"""Does each library hold machine code for every target GPU?"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from . import fatbin, prebuilt
from .context import Context, Details, Failure, package_folder, require


def targets(context: Context) -> list[str]:
    """The lock's targets and the GPUs at hand. With neither, what the prebuilt FusedAdam was compiled for."""
    found = {*(context.lock["gpus"] if context.lock else ()), *context.capabilities}
    if not found:
        try:
            cubins = set().union(*fatbin.read(prebuilt.files(context)["fused_adam"]))
        except (Failure, KeyError, ImportError):  # op-code reports that; the other checks can still be of use
            cubins = set()
        found = {f"{cubin.major}.{cubin.minor}" for cubin in cubins}
    if not found:
        sources = fatbin.read(torch_library())
        common = [cubin for cubin in set().union(*sources) if _share(sources, f"{cubin[0]}.{cubin[1]}") > 0.5]
        found = {f"{cubin.major}.{cubin.minor}" for cubin in sorted(common)[-1:]}
    require(found, "there is no GPU target: neither torch nor DeepSpeed's ops hold machine code")
    return sorted(found, key=float)


def _share(sources: Sequence[set[fatbin.Cubin]], target: str) -> float:
    served = sum(any(cubin.serves(target) for cubin in cubins) for cubins in sources)
    return served / max(len(sources), 1)


def require_code(
    what: str, path: Path, wanted: Sequence[str], fix: str, *, share: float = 1, ptx: bool = False
) -> list[str]:
    """`share` of the library's CUDA sources must serve each target. Gives the architectures that it holds."""
    sources = fatbin.read(path, ptx=ptx)
    held = [str(cubin) for cubin in sorted(set().union(*sources))]
    missing = [target for target in wanted if _share(sources, target) < share]
    require(
        not missing,
        f"{what} has no machine code for compute capability {', '.join(missing)} "
        f"({path.name} holds {', '.join(held) or 'none'}): no kernel image is available there",
        fix,
    )
    return held


def torch_library() -> Path:
    folder = package_folder("torch")
    library = folder / "lib" / "libtorch_cuda.so"
    require(
        library.exists(),
        "Torch not compiled with CUDA enabled: it has no libtorch_cuda.so",
        "Install a CUDA build of torch.",
    )
    return library.resolve()


def torch_code(context: Context) -> Details:
    # A few of torch's sources are built for chosen GPUs only, so one of them is no proof, and no objection.
    library, wanted = torch_library(), targets(context)
    fix = "Choose a torch build for this GPU: `envbuilder check --gpu NAME` names one."
    return {"targets": wanted, "code": require_code("torch", library, wanted, fix, share=0.5)}


def op_code(context: Context) -> Details:
    files = prebuilt.files(context)
    prebuilt.file(context, "fused_adam")
    wanted = targets(context)
    fix = "Build the ops for this GPU: `envbuilder make --gpu NAME`, or TORCH_CUDA_ARCH_LIST by hand."
    with_cuda = prebuilt.with_cuda(context)
    code = {
        name: require_code(name, path, wanted, fix)
        for name, path in files.items()
        if fatbin.read(path) or name in with_cuda
    }
    return {"targets": wanted, "code": code}
