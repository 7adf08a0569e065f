"""Edits, a read-only HOME and a foreign PYTHONPATH, on the real stack. Only a second environment is changed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from envbuilder.inside import layout, manifest

pytestmark = pytest.mark.slow


def envbuilder(*arguments, code=0, **variables):
    command = [sys.executable, "-m", "envbuilder", *arguments]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_an_edit_or_chmod_stays_in_its_environment(real_folder, tmp_path):
    make = ["make", "--lock", real_folder / "conda-lock.yml", "--build-only", "--out"]
    envbuilder(*make, tmp_path / "a")
    first, a = (real_folder / "env").resolve(), (tmp_path / "a/env").resolve()
    site = layout.site_packages(a).relative_to(a)
    names = [site / "torch/nn/modules/linear.py", site / "torch/include/ATen/RedispatchFunctions.h"]
    names += [
        site / "deepspeed/runtime/engine.py",
        site.parent / "argparse.py",
        "include/libaio.h",
        "bin/python",
    ]

    def state(prefix):
        return [(manifest.sha256_of(prefix / name), (prefix / name).stat().st_mode) for name in names[:-1]]

    before = state(first)
    for name in names:
        with (a / name).open("ab") as file:
            file.write(b"\n# patched\n")
        (a / name).chmod(0o600)
    files = [(name, status) for name, status in manifest.walk(a, everything=True) if not (a / name).is_dir()]
    assert not [name for name, status in files if status.st_nlink > 1 and status.st_size <= manifest.LARGE]
    envbuilder(*make, tmp_path / "later")
    assert state(first) == state(tmp_path / "later/env") == before
    envbuilder("run", tmp_path / "later", "--", "python", "-c", "import torch.nn")
    for name in ("a", "later"):
        shutil.rmtree(tmp_path / name)


def test_deepspeed_imports_under_a_read_only_home(real_folder, tmp_path):
    code = "import deepspeed, torch.utils.cpp_extension as e; e._get_build_directory('op', False)"
    envbuilder("run", real_folder, "--", "python", "-c", code, HOME="/proc/self", TMPDIR=str(tmp_path))
    assert list(tmp_path.glob("home-*/torch_extensions_dir/op"))


def test_a_numpy_on_pythonpath_fails_the_checks_as_it_would_the_run(real_folder, tmp_path):
    (tmp_path / "numpy").mkdir()
    (tmp_path / "numpy/__init__.py").write_text("raise ImportError('built for another Python')")
    arguments = ["certify", real_folder, "--only", "lock", "--json"]
    (check,) = json.loads(envbuilder(*arguments, code=1, PYTHONPATH=str(tmp_path)))["checks"]
    assert "PYTHONPATH hides the locked packages with its own: numpy" in check["message"]
