"""The torchaudio for a torch, from the matrix. One release names no torch, so pip alone takes it for any."""

import re
from collections import defaultdict
from collections.abc import Mapping

from packaging.requirements import Requirement

from envbuilder.matrix import load_matrix
from envbuilder.matrix.versions import minor

NAME = "torchaudio"
_VERSION = re.compile(r"\d+(?:\.\d+)*")


def _stacks() -> list[dict[str, str]]:
    """Each torch with its companions, as specifiers, the newest first. A site's matrix may give none."""
    catalog = load_matrix().catalog
    stacks = (
        {
            "torch": f"=={torch}",
            **{name: catalog.column("torch", torch, name) for name in ("torchvision", NAME)},
        }
        for torch in catalog.known["torch"]
    )
    return [stack for stack in stacks if all(stack.values())]


def beside(pins: Mapping[str, Requirement]) -> str:
    """No newer than that of the newest torch that the pins allow. Older ones name their torch."""

    def allowed(stack: dict[str, str]) -> bool:
        named = ((name, one) for name in stack if name in pins for one in _VERSION.findall(stack[name])[:1])
        return all(version in pins[name].specifier for name, version in named)

    stacks = _stacks()
    nearest = [*filter(allowed, stacks), *stacks[-1:], {NAME: ""}][0]
    return NAME + re.sub(r"^==(?=[\d.]+$)", "<=", nearest[NAME])


def beside_the_installed() -> str:
    """A word for a shell. It takes a release that serves several minors of torch only for those."""
    minors = defaultdict(set)
    for stack in _stacks():
        if exact := re.fullmatch(r"==([\d.]+)", stack[NAME]):
            minors[exact[1]].add(minor(stack["torch"].removeprefix("==")))
    release, served = max(minors.items(), key=lambda item: len(item[1]), default=("", set()))
    if len(served) < 2:
        return NAME
    asks = f"pip list --format=freeze | grep -qE '^torch==({'|'.join(sorted(served))})[.]'"
    return f"{NAME}$({asks} && echo == || echo '!='){release}"
