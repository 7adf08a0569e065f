"""What a package's build runs in place of gcc, g++ and nvcc. It is copied, and run as a script of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

_NESTED = "ENVBUILDER_COMPILING"  # nvcc runs the host compiler, and those runs are part of its one file
_TARGETS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_THREADS = ("--threads", "-t")


def without(words: list[str], options: tuple[str, ...]) -> list[str]:
    """Drop each of these options with its value, whether that follows a space or a `=`."""
    return [
        word
        for place, word in enumerate(words)
        if word.partition("=")[0] not in options and ["", *words][place] not in options
    ]


def arguments(settings: dict[str, Any], words: list[str]) -> list[str]:
    words = [settings["swaps"].get(word, word) for word in words if not word.startswith(settings["rpath"])]
    if any(word.startswith("-DTORCH_EXTENSION_NAME") for word in words):  # torch's headers refuse older ones
        words = ["-std=c++17" if word in ("-std=c++11", "-std=c++14") else word for word in words]
    if not settings["nvcc"]:
        return [*(settings["linking"] if "-shared" in words else ()), *words]
    words = without(words, _THREADS)  # each thread takes the memory of a whole job
    if settings["sms"] and "-c" in words:
        words = [
            *without(words, _TARGETS),
            *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in settings["sms"]),
        ]
    return words


def launch(settings: dict[str, Any]) -> None:
    command = [settings["compiler"], *arguments(settings, sys.argv[1:])]
    if not settings["tally"] or _NESTED in os.environ or "-c" not in command or "-o" not in command[:-1]:
        os.execv(command[0], command)
    output = os.path.relpath(command[command.index("-o") + 1], sys.prefix)
    status = subprocess.call([*settings["cache"], *command], env={**os.environ, _NESTED: "1"})
    if status == 0:
        with open(settings["tally"], "a", encoding="utf-8") as file:
            print(output, file=file)
    sys.exit(status if status >= 0 else f"{os.path.basename(command[0])}: Killed by signal {-status}")
