"""Write a cure as a line for pip that leaves the rest of the environment working.

Left to itself, pip takes the newest release of whatever it is given, and the newest torch with it. Nor does it look at
the installed packages that it is not given.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from envbuilder.diagnose import audio, history, holds, modules, needs, stated

_NEAR_TORCH = (
    "bitsandbytes",
    "triton",
    "unsloth",
    "unsloth-zoo",
)  # like those built for one torch, they must suit this one
_WITH_TORCH = "torch, torchvision, torchaudio, xformers and vllm"


@dataclass(frozen=True)
class Line:
    command: str | None = None
    note: str = ""  # what the user must know to run it, or do in its place
    newer_python: bool = False
    older_python: str = ""


def _pip(*words: str) -> str:
    return shlex.join(["pip", "install", *words])


def _installed(pattern: str) -> str:
    return f"$(pip list --format=freeze | grep -ioE {shlex.quote(f'^{pattern}')})"


def _edited(script: str) -> str:
    return f"pip list --format=freeze | sed -nE '{script}'"


def _edited_list(script: str) -> str:
    return f"$({_edited(script)})"


def same_transformers(line: Line) -> Line:
    """Within the installed major release. An old package's floor would otherwise take pip to today's."""
    major = _edited_list(r"s/^(transformers==[0-9]+)\..*/\1.*/p")
    return Line(f"{line.command} {major}", line.note) if line.command else line


def _only_below(requirement: Requirement, version: str) -> bool:
    later = (
        one
        for one in history.versions(requirement.name)
        if not Requirement(f"a<{version}").specifier.contains(one)
    )
    return not any(requirement.specifier.contains(one) for one in later)


def _companions(pins: Mapping[str, Requirement]) -> list[str]:
    """What else pip must be given. It leaves a bare name as it is, where that still fits."""
    wanted = dict(pins)
    for rule in modules.groups()["unstated"]:
        if (pin := wanted.get(rule["package"])) and _only_below(pin, rule["below"]):
            if rule.get("lowered") and any(clause.operator == ">=" for clause in pin.specifier):
                continue
            needed = Requirement(rule["needs"])
            wanted.setdefault(needed.name, needed)
    for name, twin in modules.groups()["same_release"]:
        if name in pins and pins[name].specifier:
            wanted.setdefault(twin, Requirement(f"{twin}{pins[name].specifier}"))
    return [stated.spelled(one) for name, one in wanted.items() if name not in pins]


@dataclass(frozen=True)
class Environment:
    """What the log shows of where the line will run."""

    torch: str  # its whole version, or empty
    python: str
    windows: bool  # where cmd substitutes no command, and PyPI's torch has no CUDA
    installed: Mapping[str, Version]  # as far as it is known

    def reinstall(self, name: str, *options: str) -> Line:
        """The release that is installed, and nothing else."""
        if self.windows:
            return Line(note=f"Install the same release of {name} again, with --force-reinstall --no-deps.")
        pattern = "mmcv(-full)?" if name == "mmcv" else name.replace("-", "[-_]")
        return Line(f"{_pip('--force-reinstall', '--no-deps', *options)} {_installed(f'{pattern}==.*')}")

    def for_this_torch(self, *words: str) -> Line:
        others, sound = [word for word in words if word != audio.NAME], audio.NAME in words
        if self.torch:
            torch = f"torch=={self.torch}"
            return Line(_pip(*others, *[audio.beside({"torch": Requirement(torch)})] * sound, torch))
        if self.windows:
            note = f"Run `{_pip(*words)} torch==VERSION`, with the version of the installed torch."
            return Line(note=note + f" Give {audio.NAME} the version that pytorch.org lists for it." * sound)
        return Line(
            " ".join([_pip(*others), *[audio.beside_the_installed()] * sound, _installed("torch==[^+]*")])
        )

    def install(self, pins: Mapping[str, Requirement], options: list[str], *, adding: bool = False) -> Line:
        """`adding` says that the packages are not installed yet."""
        words = [
            re.sub(r"^transformer-engine(?![\[-])", r"\g<0>[pytorch]", stated.spelled(one))
            for one in pins.values()
        ]
        if self.windows and "triton" in pins:
            return Line(
                note="PyPI has no triton for Windows: install the triton-windows for your torch, or use WSL."
            )
        bounded = any(one.specifier for one in pins.values())
        # Without it, a range that holds the installed release changes nothing.
        options = [option for option in options if option != "--upgrade" or not bounded]
        options += (
            ["--no-build-isolation"] if any(modules.in_group(name, "compiled") for name in pins) else []
        )
        needed, note = max((history.oldest_python(one) for one in pins.values()), default=0), ""
        if self.python and int(self.python.split(".")[1]) < needed:
            note = f"{' '.join(words)} needs Python 3.{needed} or later: make a new environment with that."
            return Line(note=note, newer_python=True)
        last = min(filter(None, map(needs.newest_python, pins.values())), default=None)
        if self.python and last and int(self.python.split(".")[1]) > last:
            note = f"{' '.join(words)} has no wheels for Python {self.python}: make an environment with 3.{last}."
            return Line(note=note, older_python=f"3.{last}")
        if not self.python and needed > 8:
            note = f"That needs Python 3.{needed} or later."
        if any(name in pins and pins[name].specifier for name in ("torch", "torchvision", "torchaudio")):
            return self._another_torch(words, pins)
        if (
            bounded
            and "vllm" not in pins
            and (torch := needs.own_torch(pins.values()))
            and torch != self.torch
        ):
            return self._another_torch(
                [*words, f"torch=={torch}"], {**pins, "torch": Requirement(f"torch=={torch}")}
            )
        if "mmcv" in pins and bounded and _only_below(pins["mmcv"], "2.0.0"):
            words = [re.sub("^mmcv", "mmcv-full", word) for word in words]
            note = "Before 2.0, the mmcv with compiled ops is mmcv-full: uninstall mmcv first."
        tied = any(name in _NEAR_TORCH or modules.in_group(name, "for_one_torch") for name in pins)
        serving = bool({"vllm", "sglang"} & pins.keys())
        if tied and not bounded:
            line = self.for_this_torch(*options, *words)
            return same_transformers(line) if serving and not self.windows else line
        kept = [] if tied or "--no-deps" in options else holds.for_a_search(pins, adding=adding)
        if kept and not self.windows:
            listed = _edited(holds.constraints(kept))
            return Line(f"{listed} | {_pip(*options, *words, *_companions(pins))} -c /dev/stdin", note)
        if others := [name for name in kept if name != "torch" or not self._may_move_torch(pins)]:
            note += (
                f" If `--dry-run` shows that it would move one of {', '.join(others)}, add its NAME==VERSION."
            )
        if not serving and self._may_move_torch(pins):
            held = self.for_this_torch(*options, *words, *_companions(pins))
            if held.command:
                return Line(held.command, note.strip())
            note += " Add torch==VERSION, with the version of the installed torch, or pip may replace that."
        if "vllm" in pins:
            note += " vllm brings its own torch: compile flash-attn and the like again if that changes."
        return Line(_pip(*options, *words, *_companions(pins)), note.strip())

    def with_followers(
        self, line: Line, limits: list[Requirement], free: list[str], held: list[holds.Hold]
    ) -> Line:
        """With packages that may be installed. pip moves the `free` ones only if they refuse the line's pins."""
        if not line.command or "--no-deps" in line.command:
            return line
        wanted = {one.name: stated.spelled(one) for one in limits}
        held = [one for one in held if one.limit not in line.command]
        known = [one.limit for one in held if self.installed.get(one.package, one.below) < one.below]
        held = [one for one in held if one.package not in self.installed]
        command = " ".join([line.command, *map(shlex.quote, known)])
        if self.windows:
            notes = [f"Add {' and '.join(map(repr, wanted.values()))}, if installed."] * bool(wanted)
            notes += [f"Add {one.limit!r} if yours is older than {one.below}." for one in held]
            return replace(line, command=command, note=" ".join([line.note, *notes]).strip())
        steps = [f"s/^{name}==.*/{one}/p" for name, one in wanted.items()]
        steps += [one.sed_step for one in held]
        if bare := "|".join(name for name in free if name not in wanted):
            steps.append(rf"s/^({bare})==.*/\1/p")
        return replace(line, command=f"{command} {_edited_list('; '.join(steps))}" if steps else command)

    def _may_move_torch(self, pins: Mapping[str, Requirement]) -> bool:
        """Whether the release that pip would take asks for a newer torch than may be installed."""
        floors = filter(
            None, (needs.torch_floor(one, self.python) for one in pins.values() if one.name != "torch")
        )
        return any(not self.torch or Version(self.torch) < floor for floor in floors)

    def _another_torch(self, words: list[str], pins: Mapping[str, Requirement]) -> Line:
        again = "Compile flash-attn, apex and the like again afterwards."
        if self.windows:
            return Line(
                note=f"Take {words[0]} from PyTorch's index for your CUDA, and move {_WITH_TORCH} together. {again}"
            )
        script = rf"s/^(torchvision|xformers|vllm)==.*/\1/p; s/^{audio.NAME}==.*/{audio.beside(pins)}/p"
        followers = _edited_list(script)
        index = "If torch came from PyTorch's index, as on Windows, add that --index-url."
        return Line(f"{_pip(*words)} {followers}", f"The line moves {_WITH_TORCH} together. {index} {again}")
