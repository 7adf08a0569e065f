"""Each numerical check fails when it is fed a wrong implementation. tests/certify/test_real.py has the right ones."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from envbuilder import host
from envbuilder.certify import plan, suite, targets
from envbuilder.certify.checks import CHECKS, CheckSpec
from envbuilder.lock.file import read_lock
from envbuilder.support.progress import Reporter

pytestmark = pytest.mark.slow

FED = {
    "zero1": "sum-for-mean",
    "zero2": "scale no-momentum stale-shard",
    "zero3": "sum-for-mean",
    "zero2-bf16": "sum-for-mean no-momentum signs-only",
    "zero2-offload": "averaged-twice",
    "zero2-adamw8bit": "sum-for-mean",
    "fp16-bounds": "scale sum-for-mean no-momentum",
    "checkpoint": "no-optimizer-state",
    "ddp": "sum-for-mean",
    "collectives": "mean-for-sum no-broadcast",
    "bitsandbytes-adamw8bit": "short-steps long-steps no-momentum",
    "bitsandbytes-nf4": "nf4-scale",
    "bitsandbytes-int8": "int8-scale",
    "cpu-adam": "op-scale op-no-momentum op-no-decay",  # FusedAdam's checks make the same comparison
    "matmul": "no-bias",
    "conv2d": "backward-scale",
    "attention": "no-mask",
    "cusolver": "factor-scale",
    "nvrtc": "kernel-scale",
    "torch-compile": "compiled-scale",
}
CASES = [f"{check}/{fault}" for check, faults in FED.items() for fault in faults.split()]


def faulty(case):
    name, fault = case.split("/")
    fp16 = CheckSpec("fp16-bounds", "faults.bounds_of", "torch._dynamo", {"precision": "fp16"})
    spec = next(spec for spec in (*CHECKS, fp16) if spec.name == name)
    arguments = {"fault": fault, "function": spec.function, "arguments": spec.arguments}
    return dataclasses.replace(spec, name=case, function="faults.with_fault", arguments=arguments)


@pytest.fixture(scope="module")
def outcomes(real_folder, tmp_path_factory):
    """One run for all of them, since importing the stack takes longer than any."""
    folder = tmp_path_factory.mktemp("faults")
    shutil.copytree(suite.CHECKS_DIR.parent, folder / "inside")
    shutil.copy(Path(__file__).with_name("faults.py"), folder / "inside/checks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(host, "gpu_present", lambda: False)
        patch.setattr(suite, "CHECKS_DIR", folder / "inside/checks")
        patch.setattr(plan, "choose", lambda **_: list(map(faulty, CASES)))
        target = targets.environment(real_folder / "env", read_lock(real_folder / "conda-lock.yml"))
        certificate = suite.certify(target, reporter=Reporter(), logs=folder / "logs", only=CASES)
    return {check.name: check for check in certificate.checks}


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_implementation_fails(outcomes, case):
    print(outcomes[case].message)
    assert outcomes[case].status == "failed"
    assert "gives wrong numbers" in outcomes[case].message
