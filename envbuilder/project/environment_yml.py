"""conda's environment.yml, read into a Project."""

import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from envbuilder.project import requirements_txt
from envbuilder.project.model import COMPANIONS, FROM_CONDA, Project, StackSpec
from envbuilder.project.yaml_file import read_yaml
from envbuilder.support.errors import BadInput

_SPEC = re.compile(
    r"(?:\S+::)?(?P<name>[a-z0-9_][\w.-]*) ?(?P<version>(?:[<>=!~]*[\d*][\w.*+!]*[,|]?)*)(?:[= ](?P<build>[\w.*]+))?"
)
_NAMES_THE_CUDA = (
    "pytorch-cuda",
    "cudatoolkit",
    "cudatoolkit-dev",
    "cuda-toolkit",
    "cuda-version",
    "cuda",
    "cuda-nvcc",
)
# The stack has its own toolchain and CUDA libraries.
_PROVIDED = re.compile(
    r"_.*|cuda-.*|cudnn|nccl|magma.*|libtorch|pytorch-mutex|gds-tools|nsight-.*|python_abi|libaio"
    r"|lib(cublas|cudnn|cudss|cufft|cufile|curand|cusolver|cusparse|cusparselt|magma|npp|nv(jitlink|jpeg|fatbin))(-.*)?"
    r"|(gcc|gxx|binutils|ld|sysroot|kernel-headers)(_.*)?|(c-|cxx-)compiler|compilers|lib(gcc|stdcxx|gomp)(-.*)?"
)
# Taken as wheels: conda's build would bring conda's torch along, or lie on top of a wheel that the stack installs.
_RENAMED = {
    **dict.fromkeys(("pytorch", "pytorch-gpu"), "torch"),
    "torchtriton": "triton",
    "pytorch_geometric": "torch-geometric",
    "msgpack-python": "msgpack",
}
_AS_WHEELS = frozenset(
    {
        *COMPANIONS, "accelerate", "bitsandbytes", "captum", "datasets", "deepspeed", "diffusers", "einops",
        "fastai", "filelock", "flash-attn", "fsspec", "gpytorch", "hjson", "huggingface_hub", "jinja2",
        "kornia", "lightning", "markupsafe", "matplotlib", "mpmath", "networkx", "ninja", "numpy",
        "nvidia-ml-py", "optimum", "packaging", "pandas", "peft", "pillow", "psutil", "py-cpuinfo",
        "pydantic", "pytorch-lightning", "pyyaml", "regex", "requests", "safetensors", "scikit-learn",
        "scipy", "sentence-transformers", "sympy", "tensorboard", "timm", "tokenizers", "torch", "torchdata",
        "torchmetrics", "torchtext", "tqdm", "transformers", "triton", "trl", "typing-extensions",
        "typing_extensions",
    }
)  # fmt: skip
_USUAL_CHANNELS = re.compile(
    r"conda-forge|defaults|nodefaults|anaconda|pytorch|nvidia(/.*)?|huggingface|xformers"
)


def _pep440(version: str) -> str:
    """conda's `=1.2` and `1.2` are `==1.2.*`."""
    parts = []
    for part in filter(None, version.split(",")):
        loose = re.fullmatch(r"=?([\d.]*?)\.?\*?", part)
        if not loose:
            parts.append(re.sub(r"^=?(?=\d)", "==", part))
        elif loose[1]:
            parts.append(f"=={loose[1]}.*")
    return ",".join(parts)


def _dependency(project: Project, text: str, origin: str) -> bool:
    """Returns False for what the stack provides."""
    requirements_txt.refuse_credentials(text, origin)
    spec = _SPEC.fullmatch(re.sub(r" ?([<>=!~,|]+) ?", r"\1", " ".join(text[:300].lower().split())))
    if not spec:
        raise BadInput(f"{origin}: {text[:100]!r} is not a conda package with a version.")
    name, version = _RENAMED.get(spec["name"], spec["name"]), spec["version"]
    if name in ("cpuonly", "pytorch-cpu"):
        raise BadInput(f"{origin} asks for {name}, and envbuilder makes CUDA environments.")
    if name == "python" or name in _NAMES_THE_CUDA:
        if wanted := _pep440(version):
            project.specs.append(
                StackSpec("python" if name == "python" else "cuda", wanted, f"{origin} ({name})")
            )
    elif name in _AS_WHEELS or name in FROM_CONDA or name in _RENAMED.values():
        try:
            project.add(Requirement(name + _pep440(version)), origin)
        except InvalidRequirement:
            raise BadInput(
                f"{origin}: {name} is taken as a wheel, and pip cannot read {version!r}."
            ) from None
        if name == "torch" and (build := re.search(r"cuda(\d\d)\.?(\d)", spec["build"] or "")):
            project.built_for(f"cu{build[1]}{build[2]}", origin)
    elif _PROVIDED.fullmatch(name):
        return False
    else:  # without the build string, which belongs to the channel that it was exported from
        project.conda.append(f"{name} {version}" if version[:1].isdigit() else name + version.strip("*"))
    return True


def read_file(project: Project, path: Path) -> None:
    document = read_yaml(path)
    dependencies = document.get("dependencies") if isinstance(document, dict) else None
    if not isinstance(dependencies, list):
        raise BadInput(f"{path} has no list of `dependencies`, so it is not an environment.yml.")
    channels = document.get("channels")
    for channel in channels if isinstance(channels, list) else ():
        if isinstance(channel, str) and not _USUAL_CHANNELS.fullmatch(channel):
            requirements_txt.refuse_credentials(channel, str(path))
            project.notes.append(
                f"{path}: the channel {channel} is left out. Packages come from conda-forge."
            )
    provided = []
    for entry in filter(None, dependencies):
        lines = entry["pip"] or [] if isinstance(entry, dict) and list(entry) == ["pip"] else None
        if isinstance(entry, str):
            if not _dependency(project, entry, str(path)):
                provided.append(re.split(r"[=<> ]", entry)[0])
        elif isinstance(lines, list) and all(isinstance(line, str) for line in lines):
            for line in lines:
                requirements_txt.read_line(project, line, f"{path} (pip)", path.parent)
        else:
            raise BadInput(f"{path}: each dependency is a package, or `pip:` with a list of requirements.")
    if provided:
        project.notes.append(f"{path}: left out, since the stack has its own: {', '.join(provided)}.")
