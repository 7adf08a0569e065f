"""The checks on a sound, real environment."""

import json
import re
import shutil
import subprocess

import jsonschema
import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.certificate.model import SCHEMA_FILE
from envbuilder.certify import plan, suite, targets
from envbuilder.certify.checks import CHECKS, package_checks
from envbuilder.inside.checks import fatbin
from envbuilder.lock.file import read_lock
from envbuilder.support.paths import PACKAGE
from envbuilder.support.progress import Reporter

pytestmark = pytest.mark.slow

LATE_RANK = """
import os, runpy, sys, time, torch
all_gather = runpy.run_path(sys.argv[1])["_all_gather"]
rank = int(os.fork() == 0)
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
time.sleep(rank / 2)
both = torch.zeros(2)
all_gather(both, torch.tensor([rank + 1.0]), async_op=True)
if rank == 0:
    print(both.tolist())
torch.distributed.barrier()
"""


def messages(certificate):
    return {check.name: check.message for check in certificate.failures}


def test_with_no_gpu_the_full_set_earns_compiled_and_no_more(real_folder, command, tmp_path):
    folder = tmp_path / "made"
    folder.mkdir()
    shutil.copy(real_folder / "conda-lock.yml", folder)
    (folder / "env").symlink_to((real_folder / "env").resolve())
    hostile = {"PYTHONOPTIMIZE": "2", "TRITON_INTERPRET": "1", "DS_ACCELERATOR": "xpu", "RANK": "7"}
    done = command(folder, "--require", "certified", "--json", WORLD_SIZE="8", SLURM_PROCID="7", **hostile)
    certificate = read_certificate(folder / "certificate.json")
    assert (certificate.level, messages(certificate)) == ("compiled", {})
    assert done.returncode == 1
    assert "certified is required, and the level is compiled" in done.stderr
    assert done.stdout == certificate.to_json()
    jsonschema.validate(json.loads(done.stdout), json.loads(SCHEMA_FILE.read_text()))
    assert certificate.lock_digest == read_lock(folder / "conda-lock.yml").digest
    assert (certificate.world_size, certificate.versions["torch"]) == (2, certificate.stack.torch)
    details = {check.name: check.details for check in certificate.checks}
    assert details["zero3"]["file"] == details["op-load"]["files"]["cpu_adam"]
    assert details["zero3"]["file"].startswith("$PREFIX/lib/")
    assert str(real_folder.resolve()) not in done.stdout

    partial = command(folder, "--only", "packages", "--json")
    assert (partial.returncode, json.loads(partial.stdout)["level"]) == (0, "none")
    assert command(folder, "--only", "packages", "--require", "compiled").returncode == 1
    assert read_certificate(folder / "certificate.json") == certificate


def test_the_gpu_checks_that_can_take_the_cpu_as_their_device(real_folder, tmp_path, monkeypatch, no_gpu):
    names = [
        "torch-compile",
        "bitsandbytes-nf4",
        "bitsandbytes-int8",
        "bitsandbytes-adamw8bit",
        "zero2-adamw8bit",
    ]
    monkeypatch.setattr(
        plan, "choose", lambda **_: [spec for spec in (*CHECKS, *package_checks()) if spec.name in names]
    )
    target = targets.environment(real_folder / "env", read_lock(real_folder / "conda-lock.yml"))
    certificate = suite.certify(target, reporter=Reporter(), logs=tmp_path, only=names)
    assert (len(certificate.checks), messages(certificate)) == (len(names), {})


def test_machine_code_is_read_as_cuobjdump_reads_it(real_folder, write, tmp_path):
    tools = (real_folder / "env/bin").resolve()
    codes = ["compute_70,code=sm_70", "compute_80,code=compute_80", "compute_90a,code=sm_90a"]
    build = [tools / "nvcc", "-ccbin", tools / "g++", *(f"-gencode=arch={code}" for code in codes), "-c"]
    built = tmp_path / "kernel.o"
    subprocess.run([*build, write("kernel.cu", "__global__ void f() {}"), "-o", built], check=True)
    assert fatbin.read(built) == [{fatbin.Cubin(7, 0), fatbin.Cubin(9, 0, exact=True)}]  # and no PTX

    site = next((real_folder / "env").glob("lib/python3.*/site-packages"))
    for path in (next(site.rglob("fused_adam_op*.so")), site / "bitsandbytes/libbitsandbytes_cuda121.so"):
        listed = subprocess.check_output([tools / "cuobjdump", "-lelf", path], text=True)
        found = [str(cubin) for cubins in fatbin.read(path) for cubin in cubins]
        assert sorted(found) == sorted(re.findall(r"(sm_\w+)\.cubin", listed))


def test_an_all_gather_over_gloo_is_whole_though_nobody_waits_for_it(real_folder, tmp_path):
    """ZeRO-3 reads the results of all-gathers of which it has waited only for the last."""
    arguments = ["-c", LATE_RANK, PACKAGE / "inside/checks/over_gloo.py", tmp_path / "ranks"]
    done = subprocess.run(
        [real_folder / "env/bin/python", *arguments], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "[1.0, 2.0]\n", done.stderr
