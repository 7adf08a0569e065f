"""scripts/gpu-certificate.sh with the true wheels, on a machine like a rented one, with no network. It needs root."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.inside.layout import site_packages
from tests.gpu.stand_in import NO_NUMBERS, Gpu, Host

ROOT = Path(__file__).parents[2]
THEIRS = [
    *("torch==2.11.0", "numpy", "ninja", "pip", "einops", "msgpack", "psutil", "py-cpuinfo", "tqdm", "wheel"),
    *(
        "nvidia-ml-py",
        "transformers==5.17.0",
        "accelerate==1.15.0",
        "peft",
        "cuda-toolkit[nvcc,nvvm,crt,cccl]==13.0.*",
    ),
]


def their_machine(folder):
    """A virtual environment of Python 3.12 with torch, and a toolkit. Returns its Python and CUDA_HOME."""
    uv, python = [sys.executable, "-m", "uv"], folder / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", "3.12", folder / "venv"], check=True)
    install = ["pip", "install", "--no-cache", "--compile-bytecode", "--python", python]
    subprocess.run([*uv, *install, *THEIRS], check=True)
    wheels, toolkit = site_packages(folder / "venv") / "nvidia/cu13", folder / "cuda"
    (toolkit / "lib64").mkdir(parents=True)
    for name in ("bin", "include", "nvvm"):
        (toolkit / name).symlink_to(wheels / name)
    for library in wheels.glob("lib/lib*"):
        for name in {library.name, library.name.partition(".so")[0] + ".so"}:
            if not (toolkit / "lib64" / name).exists():
                (toolkit / "lib64" / name).symlink_to(library)
    return python, toolkit


@pytest.mark.sweep
def test_the_script_gets_a_certificate_offline(tmp_path):
    checkout, out = tmp_path / "checkout", tmp_path / "out"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    script = checkout / "scripts/gpu-certificate.sh"
    subprocess.run([script, "gather", "3.12"], check=True, env=os.environ | {"PYTHON": sys.executable})
    assert sum(path.stat().st_size for path in checkout.rglob("*")) < 64 << 20

    python, toolkit = their_machine(tmp_path)
    with tarfile.open(next(checkout.glob(".gpu-wheels/deepspeed-*.tar.gz"))) as sdist:
        header = next(name for name in sdist.getnames() if name.endswith("adam/multi_tensor_apply.cuh"))
        (tmp_path / "adam.cuh").write_bytes(sdist.extractfile(header).read())
    host = Host(tmp_path / "stand-in").add_runtime(toolkit / "include", tmp_path / "adam.cuh")
    (toolkit / "lib64/libcuda.so").symlink_to(host.lib / "libcuda.so.1")  # for the linker
    variables = host.variables(Gpu()) | {"PYTHON": str(python), "HOME": str(tmp_path)}
    variables |= {"CUDA_HOME": str(toolkit), "PATH": f"{host.folder}:{toolkit}/bin:/usr/sbin:/usr/bin"}
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    done = subprocess.run([*offline, script, "run", out, "--time-limit", "3000"], env=variables)

    certificate = read_certificate(out / "certificate.json")
    assert {check.name for check in certificate.failures} == NO_NUMBERS
    assert all("gives wrong numbers" in check.message for check in certificate.failures)
    assert {"transformers", "peft", "accelerate"} <= {check.name for check in certificate.checks}
    assert (done.returncode, (out / "bug-report.txt").exists()) == (1, True)
    shutil.rmtree(tmp_path / "venv")
