"""With its rule taken out, a refused stack is really built, and fails as the rule says."""

import os
import shutil
import subprocess

import pytest

from envbuilder.support.paths import matrices_dir
from tests.real.test_stack import ENVBUILDER

NUMPY = "import torch; torch.zeros(1).numpy()"
BITSANDBYTES = "import bitsandbytes"
# The rule, a request that breaks it, what to run once it is built (None: the build fails), and the error.
CASES = [
    (
        "deepspeed-cuda-mismatch",
        "--torch 2.4.1+cu121 --cuda 12.8 --deepspeed 0.15.4",
        None,
        "CUDAMismatchException",
    ),
    ("deepspeed-cxx20", "--torch 2.16 --cuda 13.2 --deepspeed 0.19.4", None, "C++20"),
    (
        "torch-numpy",
        "--torch 2.1 --with numpy>=2",
        ["run", "out", "python", "-c", NUMPY],
        "Numpy is not available",
    ),
    (
        "bitsandbytes-triton",
        "--torch 2.8 --cuda 12.8 --bitsandbytes 0.45.0",
        ["run", "out", "python", "-c", BITSANDBYTES],
        "triton.ops",
    ),
    (
        "bitsandbytes-cuda",
        "--torch 2.16 --cuda 13.2 --bitsandbytes 0.49.2",
        ["certify", "out", "--only", "bitsandbytes-library"],
        "libbitsandbytes_cuda132.so",
    ),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("rule", "request_", "then", "error"), CASES, ids=[case[0] for case in CASES])
def test_a_refused_stack_fails_as_its_rule_says(tmp_path, rule, request_, then, error):
    def envbuilder(*arguments, **variables):
        env = {**os.environ, "ENVBUILDER_TORCH_SOURCE": "pypi", **variables}
        done = subprocess.run(
            [*ENVBUILDER, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    make = ["make", *request_.split(), "--out", "out", "--build-only"]
    code, said = envbuilder(*make)
    assert (code, f"[{rule}]" in said) == (1, True), said

    # Other rules may speak against the same stack; all that do are taken out.
    lenient = shutil.copytree(matrices_dir(), tmp_path / "matrices")
    rules = (lenient / "rules.toml").read_text().split("\n[[rule]]")
    kept = [text for text in rules[1:] if f"[{text.split(chr(34))[1]}]" not in said]
    (lenient / "rules.toml").write_text("\n[[rule]]".join([rules[0], *kept]))
    code, said = envbuilder(*make, ENVBUILDER_MATRICES_DIR=str(lenient))
    if then:
        assert code == 0, said
        code, said = envbuilder(*then)
    logs = "".join(path.read_text() for path in tmp_path.glob("out/logs/*/build-deepspeed.log"))
    print(said)
    assert code == 1
    assert error in said + logs
    shutil.rmtree(tmp_path / "out")
