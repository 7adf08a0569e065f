"""GPU names and compute capabilities."""

import re
from collections.abc import Iterable, Mapping

from envbuilder.inside.arch import ARCH_NAME
from envbuilder.matrix.versions import key
from envbuilder.support.errors import BadInput, Refused, Unavailable
from envbuilder.support.stack import Gpu, Hardware

_CAPABILITY = re.compile(r"(?:sm|compute)?[_ -]?(\d\d?)\.?(\d)[af]?(?:\+ptx)?")
_VENDOR = re.compile(r"\b(?:nvidia|geforce|tesla|generation)\b")


def ascending(capabilities: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(capabilities), key=key))


def on_host(host: Hardware) -> tuple[str, ...]:
    """The capabilities that a stack has to serve there. Knowing none is not the same as having none."""
    if host.foreign_cpu and (host.gpus or host.unreadable):
        raise Unsupported(host.unreadable or host.gpus[0].name)
    if host.unreadable:
        raise Unavailable(
            f"The compute capability of this host's {host.unreadable} cannot be read, so no stack is chosen.",
            hint="See whether `nvidia-smi` works, or name the GPU with --gpu, as in --gpu 9.0.",
        )
    return ascending(gpu.capability for gpu in host.gpus)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", _VENDOR.sub(" ", name.lower()))


class Unsupported(Refused):
    """No stack is built for the machines that have this GPU."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} on an Arm host is not supported: {ARCH_NAME} only.")


class GpuNames:
    def __init__(self, table: Mapping[str, Iterable[str]], arm_only: Iterable[str] = ()) -> None:
        self._arm_only = set(arm_only)
        self._capabilities = ascending(table)
        self._gpus: dict[str, Gpu] = {}
        self._names = [(name, capability) for capability, names in table.items() for name in names]

    def _by_name(self) -> dict[str, Gpu]:
        if not self._gpus:
            for name, capability in self._names:
                self._gpus["".join(_words(name))] = Gpu(name=name, capability=capability)
        return self._gpus

    def named(self, text: str) -> Gpu:
        """One that a user wants to build for."""
        gpu = self.parse(text)
        if self._arm_only & {gpu.name, gpu.capability}:
            raise Unsupported(gpu.name)
        return gpu

    def parse(self, text: str) -> Gpu:
        """A GPU from `9.0`, `sm_90`, `h100` or `NVIDIA H100 80GB HBM3`."""
        if match := _CAPABILITY.fullmatch(text.strip().lower()):
            capability = f"{int(match[1])}.{match[2]}"
            if self._capabilities and capability not in self._capabilities:
                known = ", ".join(self._capabilities)
                raise BadInput(f"Unknown compute capability {text.strip()}.", hint=f"Known: {known}.")
            return Gpu(name=f"sm_{capability.replace('.', '')}", capability=capability)
        gpus, words = self._by_name(), _words(text[:200])
        # The longest known beginning wins, so that "RTX 6000 Ada" is never read as another 6000.
        for length in range(len(words), 0, -1):
            whole = "".join(words[:length])
            names = (whole, re.sub(r"(?<=\d)(?:ti|super|d)$", "", whole))
            for spelling in (line + name for name in names for line in ("", "rtx", "gtx")):
                if spelling in gpus:
                    return gpus[spelling]
        squeezed = "".join(words)
        digits = re.findall(r"\d{2,}", squeezed)[:1]
        like = [gpu.name for name, gpu in gpus.items() if digits and re.findall(r"\d+", name)[:1] == digits]
        maybe = f"Did you mean {' or '.join(like)}? " if like else ""
        raise BadInput(
            f"Unknown GPU {text!r}.",
            hint=f"{maybe}A compute capability, such as 9.0 or sm_90, always works: "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints it.",
        )
