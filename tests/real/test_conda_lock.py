"""conda-lock itself installs a lock of ours, with conda-forge's Python and loopback wheels."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import packages


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="conda-lock needs micromamba to install")
def test_conda_lock_installs_ours(tiny):
    stacks = tiny.matrices / "stacks.toml"
    brought = {
        "setuptools": "75.6.0",
        "wheel": "0.45.1",
    }  # by conda's pip; the solver looks them up on PyPI too
    specs = "".join(f', "{name}={version}"' for name, version in brought.items())
    stacks.write_text(stacks.read_text().replace('"packaging"]', f'"packaging=24.0", "pip"{specs}]'))
    for name, version in brought.items():
        tiny.server.add(packages.wheel(name, version))
    tiny.server.add(packages.wheel("deepspeed", "0.15.4"))
    network = {name: value for name, value in os.environ.items() if name not in tiny.env}
    tiny.run("lock", "--torch", "2.4", "--out", "out", env={**network, "ENVBUILDER_CONDA_MIRROR": None})
    command = [sys.executable, "-m", "conda_lock", "install", "--conda", shutil.which("micromamba")]
    environment = {**os.environ, "MAMBA_ROOT_PREFIX": str(tiny.root / "mamba")}
    prefix = tiny.root / "theirs"
    subprocess.run(
        [*command, "--prefix", prefix, tiny.root / "out/conda-lock.yml"], check=True, env=environment
    )
    code = "import torch, deepspeed, packaging; print(torch.__version__, packaging.__version__)"
    assert subprocess.check_output([prefix / "bin/python", "-c", code], text=True) == "2.4.1 24.0\n"
