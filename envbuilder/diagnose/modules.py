"""Import names that are known to be packages, from modules.toml."""

import re
from functools import cache
from typing import Any

from packaging.utils import canonicalize_name

from envbuilder.diagnose.signatures import DATA
from envbuilder.support.files import read_toml

_ON_PYPI = ("stack", "compiled", "for_one_torch", "plain")
_BUILDING = re.compile(
    r"(?:Failed building wheel for |Failed to build `?|likely indicates that `|/pip-install-\w+/)([A-Za-z][A-Za-z-]*)"
)
_BUILD_FAILED = re.compile(
    r"Failed building wheel for |Could not build wheels for |Failed to build |metadata-generation-failed"
    r"|[/\\]pip-(?:req-build|install)-|\[end of output\]"
    r"|Getting requirements to build wheel did not|setup\.py install for .{1,80}error"
)


@cache
def groups() -> dict[str, Any]:
    return read_toml(DATA / "modules.toml")


def well_known() -> list[str]:
    return [name for group in (*_ON_PYPI, "elsewhere", "renamed") for name in groups()[group]]


def is_package(module: str) -> bool:
    top = module.partition(".")[0]
    return distribution(top) is not None or top in groups()["elsewhere"]


def distribution(module: str) -> str | None:
    """The name under which pip installs a well-known module."""
    known = any(module in groups()[group] for group in _ON_PYPI)
    renamed: str | None = groups()["renamed"].get(module)
    return renamed or (canonicalize_name(module) if known else None)


def in_group(name: str, group: str) -> bool:
    return name in map(distribution, groups()[group])


def binary(module: str) -> str | None:
    """The package of a module that is compiled against torch or CUDA."""
    module = module.replace("-", "_")
    name = distribution(module) or ""
    if name == "bitsandbytes" or in_group(name, "compiled") or in_group(name, "for_one_torch"):
        return name
    return (
        module
        if module in groups()["elsewhere"] and module not in ("clip", "taming", "megatron", "ldm")
        else None
    )


def packages_named(text: str) -> list[str]:
    """Those that a message names, itself or by a file or module of theirs. An everyday word does not count."""
    words = (word.removeprefix("lib") if "torch" in word else word for word in re.findall(r"\w[\w-]*", text))
    modules = (word.replace("-", "_") for word in words if word not in groups()["everyday"])
    return list(dict.fromkeys(filter(None, map(distribution, modules))))


def build_failed(log: str) -> bool:
    """Whether pip or uv could not build a package from its source. An editable one is the user's own."""
    return bool(_BUILD_FAILED.search(log)) and "building editable" not in log.lower()


def being_built(log: str) -> list[str]:
    """The well-known package whose build by pip or uv failed."""
    collected = re.findall(r"Collecting ([\w-]+)", log) if "subprocess-exited-with-error" in log else []
    return packages_named(" ".join(_BUILDING.findall(log)[-1:] or collected[-1:]))
