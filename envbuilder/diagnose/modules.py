"""Import names that are known to be packages, from modules.toml."""

import re
from functools import cache
from typing import Any

from packaging.utils import canonicalize_name

from envbuilder.diagnose.signatures import DATA
from envbuilder.support.files import read_toml

_ON_PYPI = ("stack", "compiled", "for_one_torch", "plain", "distant")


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
