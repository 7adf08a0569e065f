"""A whole stack of stand-in packages on loopback, with its own matrix, cache and home folder.

The real solvers and installers run. Its Python is a copy of the one running the tests, and it builds no ops.
"""

import functools
import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import packages
from tests.support.server import Server

PYTHON = "{}.{}".format(*sys.version_info)
SITE = f"lib/python{PYTHON}/site-packages"
ROW = f"torch2.4.1-cu121-cuda12.4-py{PYTHON}"
ROW_FROM_INDEX = f"torch2.4.1-cu124-cuda12.4-py{PYTHON}"
NEWER_ROW = f"torch2.8.0-cu128-cuda12.8-py{PYTHON}"

_COMMON = f'python = "{PYTHON}", gcc = "12", deepspeed = "0.15.4", triton = "3.0.0", '
_COMMON += 'bitsandbytes = "0.50.2", numpy = "1.26.4"'
STACKS = f"""
as_of = "2025-01-01"
glibc = "2.28"
targets = ["8.0", "9.0"]
rows = [
  {{ torch = "2.4.1", torch_cuda = "12.1", cuda = "12.4", torch_source = "pypi", {_COMMON} }},
  {{ torch = "2.4.1", torch_cuda = "12.4", cuda = "12.4", torch_source = "pytorch", {_COMMON} }},
  {{ torch = "2.8.0", torch_cuda = "12.8", cuda = "12.8", torch_source = "pypi", {_COMMON} }},
]
[[specs]]
conda = ["python={{python}}", "cuda-version={{cuda}}", "packaging"]
wheels = ["triton=={{triton}}", "bitsandbytes=={{bitsandbytes}}", "numpy"]
preferences = ["numpy=={{numpy}}"]
"""
OPS = """
cpu = "x86-64"
cpu_flags = []
always = []
"""
# Like the real one, it cannot run before torch is installed. A file beside the made folder steers it.
DEEPSPEED_SETUP = """
import pathlib, subprocess, sys, torch
from packages import wheel

steering = pathlib.Path(sys.prefix).parents[2] / "build-should"
if steering.exists() and steering.read_text() == "fail":
    print("noise\\n" * 3000 + "op.cpp:1:10: fatal error: cusparse.h: No such file or directory\\n" + "noise\\n" * 50)
    sys.exit(1)
if steering.exists() and steering.read_text() == "hang":
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    steering.with_name("build-child").write_text(str(child.pid))
    child.wait()
name, data = wheel("deepspeed", "0.15.4", ["torch", "hjson", "packaging>=20"])
pathlib.Path(sys.argv[-1], name).write_bytes(data)
"""


def python_package(version=None):
    executable = Path(os.path.realpath(sys.executable))
    files = {
        "bin/python": executable.read_bytes(),
        "pyvenv.cfg": f"home = {executable.parent}\ninclude-system-site-packages = false\n",
        f"{SITE}/README.txt": "Packages\n",
    }
    return packages.conda("python", version or platform.python_version(), files)


def deepspeed_sdist():
    files = {"setup.py": DEEPSPEED_SETUP, "packages.py": Path(packages.__file__).read_text()}
    files["pyproject.toml"] = '[build-system]\nrequires = ["builder"]\n'
    return packages.sdist("deepspeed", "0.15.4", files, ["torch", "hjson", "packaging>=20"])


@functools.cache
def _contents():
    wheel, needs = packages.wheel, ["nvidia-cuda-runtime-cu12==12.1.105", "triton==3.0.0", "fsspec"]
    cudart = {
        "nvidia/cuda_runtime/lib/libcudart.so.12": "the wheel's",
        "nvidia/cuda_runtime/include/cuda.h": "the wheel's",
    }
    pypi = [wheel("torch", "2.4.1", needs), wheel("torch", "2.8.0", needs), deepspeed_sdist()]
    pypi += [
        wheel("nvidia-cuda-runtime-cu12", "12.1.105", files=cudart),
        wheel("torchvision", "0.19.1", ["torch==2.4.1"]),
    ]
    plain = "triton 3.0.0,bitsandbytes 0.50.2,numpy 1.26.4,numpy 2.0.0,hjson 3.1,builder 1.0,fsspec 1.0,"
    plain += "fsspec 2.0,packaging 24.0,packaging 25.0"
    pypi += [wheel(*pair.split()) for pair in plain.split(",")]
    pypi += [
        wheel("peft", "1.0", ["torch>=2"]),
        wheel("datasets", "1.0", ["fsspec<2"]),
        wheel("vllm", "1.0", ["torch>=2.8"]),
    ]
    index = [wheel("torch", "2.4.1+cu124", needs), wheel("torchvision", "0.19.1+cu124", ["torch==2.4.1"])]
    index += [wheel("fsspec", "0.1"), wheel("numpy", "1.26.4", tag="py2.py3-none-any")]  # stale copies
    toolkit = {
        "targets/x86_64-linux/include/cuda.h": "conda's",
        "targets/x86_64-linux/lib/libcudart.so": "conda's",
    }
    packaging = {
        f"{SITE}/packaging/__init__.py": "",
        f"{SITE}/packaging-24.0.dist-info/METADATA": packages.metadata("packaging", "24.0"),
    }
    channel = [python_package(), packages.conda("packaging", "24.0", packaging, ["python"])]
    channel += [packages.conda("cuda-version", version, toolkit) for version in ("12.4", "12.8")]
    channel += [
        packages.conda("ffmpeg", "7.0", {"bin/ffmpeg": "#!/bin/sh\necho ffmpeg\n"}, timestamp=1_790_000_000)
    ]
    channel += [
        packages.conda("pytorch", "2.0", {"share/pytorch": ""}),
        packages.conda("timm", "1.0", {"share/timm": ""}, ["pytorch"]),
    ]
    return pypi, index, channel


def stocked_server(certificate=None):
    server, (pypi, index, channel) = Server(certificate), _contents()
    for built in pypi:
        server.add(built)
    server.add(packages.wheel("fsspec", "3.0"), uploaded="2026-06-01T00:00:00Z")  # after the matrix's date
    for built in index:
        server.add_to_torch_index("cu124", built)
    for built in channel:
        server.add_conda(built)
    return server


class Tiny:
    """Commands run in `root`. `env` is their whole environment, with the launcher on PATH as `envbuilder`."""

    def __init__(self, root):
        self.root, self.server = root, stocked_server()
        self.home, self.cache, self.matrices = root / "home", root / "cache", root / "matrices"
        self.launcher = root / "bin/envbuilder"
        for folder in (self.home, self.matrices, self.launcher.parent):
            folder.mkdir()
        (self.matrices / "stacks.toml").write_text(STACKS)
        (self.matrices / "rdma.toml").write_text("packages = []\n")
        (self.matrices / "ops.toml").write_text(OPS)
        self.launcher.write_text(
            f"#!{sys.executable}\n" + Path(__file__).with_name("launcher.py").read_text()
        )
        self.launcher.chmod(0o755)
        self.env = {
            "PATH": f"{self.launcher.parent}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "CUDA_VISIBLE_DEVICES": "",
            "ENVBUILDER_CACHE_DIR": str(self.cache),
            "ENVBUILDER_MATRICES_DIR": str(self.matrices),
            "ENVBUILDER_TORCH_SOURCE": "pypi",
        } | {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self.use(self.server.url)

    def use(self, url):
        self.env |= {
            "ENVBUILDER_PYPI_INDEX": f"{url}/simple",
            "ENVBUILDER_CONDA_MIRROR": f"{url}/conda-forge",
            "ENVBUILDER_PYTORCH_INDEX": f"{url}/whl",
            "ENVBUILDER_GITHUB_MIRROR": f"{url}/github",
        }

    def _options(self, env):
        merged = {
            name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None
        }
        return {
            "cwd": self.root,
            "env": merged,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }

    def start(self, *arguments, env=None):
        # A shell's background jobs ignore SIGINT, and the command would inherit that from the test run.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([self.launcher, *map(str, arguments)], preexec_fn=heed, **self._options(env))

    def run(self, *arguments, env=None, code=0):
        """Asserts the exit code, and that no traceback was shown. In `env`, None unsets."""
        done = subprocess.run([self.launcher, *map(str, arguments)], timeout=120, **self._options(env))
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)
