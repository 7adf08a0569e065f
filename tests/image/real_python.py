"""The tiny stack with conda-forge's real Python, which a container needs."""

import subprocess
from pathlib import Path

from envbuilder.pack.files import conda_file
from envbuilder.sources.download import download
from envbuilder.sources.mirrors import find_sources
from envbuilder.sources.rattler_tool import call_rattler
from envbuilder.support.files import read_toml
from envbuilder.support.paths import matrices_dirs
from tests.support import packages
from tests.support.tiny import PYTHON, STACKS, Tiny

# Each build leaves a mark of its own, so that a second compile shows.
SETUP = """
import os, pathlib, sys, torch, setuptools
from packages import wheel

if "bdist_wheel" not in sys.argv:
    setuptools.setup(name={name!r}, version={version!r}, py_modules=[])
    sys.exit()
if {name!r} == "broken":
    sys.exit("op.cpp:1:10: fatal error: cusparse.h: No such file or directory")
name, data = wheel({name!r}, {version!r}, files={{"{name}/__init__.py": f"BUILD = {{os.urandom(8).hex()!r}}"}})
out = pathlib.Path(sys.argv[sys.argv.index("--dist-dir" if "--dist-dir" in sys.argv else "-d") + 1])
out.mkdir(exist_ok=True)
(out / name).write_bytes(data)
"""


def source_package(name, version):
    files = {
        "setup.py": SETUP.format(name=name, version=version),
        "packages.py": Path(packages.__file__).read_text(),
    }
    return packages.sdist(name, version, files, ["torch", "hjson"])


class _Patient(Tiny):
    def run(self, *arguments, env=None, code=0):
        """With no time limit: a build takes minutes on a busy machine."""
        child = self.start(*arguments, env=env)
        stdout, stderr = child.communicate()
        assert "Traceback" not in stderr, stderr
        assert child.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)


def tiny_for_containers(root):
    tiny, sources = _Patient(root), find_sources()
    job = {
        "action": "solve",
        "specs": [f"python={PYTHON}", "pip", "setuptools", "wheel"],
        "extras": [],
        "pins": [],
    }
    job |= {"as_of": "2026-12-31", "virtual": {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}}
    found = call_rattler(job, "solving Python", sources, root / "solve.log")
    server = tiny.server
    server.records = {name: record for name, record in server.records.items() if record["name"] != "python"}
    for package in found:
        filename = package["filename"]
        data = download(package["url"], filename, package["sha256"], sources).read_bytes()
        record = {key: package[key] for key in ("name", "version", "depends", "sha256", "md5", "size")}
        build = filename.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]
        record |= {
            "build": build,
            "build_number": 0,
            "subdir": package["subdir"],
            "timestamp": 1_700_000_000_000,
        }
        server.add_conda((filename, data, record))
        if package["subdir"] == "noarch" and package["version"].replace(".", "").isdigit():
            server.add(packages.wheel(package["name"], package["version"]))  # the wheel solver looks them up
    (tiny.matrices / "rdma.toml").unlink()
    for package in read_toml(matrices_dirs()[-1] / "rdma.toml")["packages"]:
        file = conda_file(package["subdir"], package["filename"], package["sha256"], sources)
        server.files[file.filename] = download(file.url, file.filename, file.sha256, sources).read_bytes()
    for name, version in (("deepspeed", "0.15.4"), ("kernels", "1.0"), ("broken", "1.0")):
        server.add(source_package(name, version))
    (tiny.matrices / "stacks.toml").write_text(
        STACKS.replace('"packaging"]', '"pip", "setuptools", "wheel"]')
    )
    return tiny
