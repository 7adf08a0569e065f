"""Every op that matrices/ops.toml calls buildable is built, loads, and holds its machine code."""

import shutil

import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.lock.file import read_lock
from tests.real.test_stack import ENVBUILDER, output


@pytest.mark.sweep
@pytest.mark.parametrize("flags", ["--torch 2.4 --cuda 12.4 --native", "--torch 2.8", "--torch 2.16"])
def test_ops_all(tmp_path, flags):
    out = tmp_path / "out"
    output(
        [*ENVBUILDER, "make", *flags.split(), "--torch-source=pypi", "--ops=all", "--gpu=8.0", "--out", out]
    )
    checks = {check.name: check for check in read_certificate(out / "certificate.json").checks}
    assert set(checks["op-load"].details["files"]) == set(read_lock(out / "conda-lock.yml").ops.names)
    assert checks["op-code"].details["code"]["transformer_inference"] == ["sm_80"]
    shutil.rmtree(out)
