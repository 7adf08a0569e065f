import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny import Tiny

os.environ.setdefault("ENVBUILDER_GITHUB_MIRROR", "file:///nonexistent")  # no test asks GitHub for a wheel


@pytest.fixture
def tiny(tmp_path):
    stack = Tiny(tmp_path)
    yield stack
    stack.server.close()


@pytest.fixture(scope="session")
def real_folder(tmp_path_factory):
    """The real torch 2.4 stack, made once. ENVBUILDER_TEST_FOLDER names one that is already made."""
    if os.environ.get("ENVBUILDER_TEST_FOLDER"):
        yield Path(os.environ["ENVBUILDER_TEST_FOLDER"])
        return
    folder = tmp_path_factory.mktemp("real") / "stack"
    command = [
        sys.executable,
        "-m",
        "envbuilder",
        "make",
        "--torch",
        "2.4",
        "--cuda",
        "12.4",
        "--out",
        folder,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny_lock(tmp_path_factory):
    """A lock of the tiny stack, written against a server that no longer exists."""
    stack = Tiny(tmp_path_factory.mktemp("locked"))
    stack.run("lock", "--torch", "2.4", "--out", "out")
    stack.server.close()
    return stack.root / "out/conda-lock.yml"
