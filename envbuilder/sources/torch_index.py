"""The default address of PyTorch's index. Like those of PyPI and conda-forge, it is the installer's own."""

import functools
import os
import re
import sys

from uv import find_uv_bin

from envbuilder.support import process
from envbuilder.support.errors import Unavailable

_BUILD = "cu124"  # any that uv knows: they lie side by side


@functools.cache
def default_torch_index() -> str:
    """Offline, uv logs the page that it would have asked for, and connects to nothing."""
    command = [find_uv_bin(), "pip", "compile", "-", "--torch-backend", _BUILD, "--python", sys.executable]
    command += ["--offline", "--no-cache", "--no-config", "--verbose"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "RUST_LOG"))}
    if found := re.search(
        rf"(https://\S+)/{_BUILD}/torch/", process.run(command, env=plain, stdin="torch").output
    ):
        return found[1]
    raise Unavailable(
        "uv did not give the address of PyTorch's index.", hint="Set ENVBUILDER_PYTORCH_INDEX to it."
    )
