"""Living in a project: `make .`, a colleague's clone, and where the environment lies."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support import packages
from tests.support.projects import Project, git
from tests.support.tiny import SITE

STEPS = "import trainer; print(trainer.STEPS)"


@pytest.fixture
def project(tiny):
    return Project(tiny, "work/trainer").describe("torch==2.4.1", "peft")


def test_a_project_is_editable_and_git_sees_only_its_lock(project, tiny):
    before = project.commit()
    done = project.run("make", ".")
    assert "envbuilder run -- python train.py" in done.stdout
    assert "The lock does not cover" in done.stdout
    assert json.loads((project.path / ".envbuilder/certificate.json").read_text())["editable"] == ["trainer"]
    assert set(project.commit()) - set(before) == {"conda-lock.yml"}
    assert str(tiny.root) not in (project.path / "conda-lock.yml").read_text()

    project.write("src/trainer.py", "STEPS = 22\n")
    assert Project(tiny, "work/trainer/src").python(STEPS) == "22"
    assert subprocess.check_output([project.path / ".envbuilder/env/bin/python", "-c", STEPS]) == b"22\n"
    project.describe("torch==2.4.1", "peft", more="[tool.ruff]\nline-length = 99\n")
    assert "pyproject.toml has changed" in project.run("run", "--", "true").stderr
    assert "Nothing has changed" in project.run("make", ".").stdout
    assert not project.run("run", "true").stderr
    tiny.run("certify", project.path)

    project.describe("torch==2.4.1", "peft", more='[project.scripts]\ntrain = "trainer:main"\n')
    assert "the packaging of the local package trainer" in project.run("make", ".", "--build-only").stderr


def test_a_clone_under_any_path_with_another_gpu_has_the_same_digest(project, tiny):
    Project(tiny, "work/trainer/libs/kernels").describe("datasets", name="kernels")
    name, data = packages.wheel("private", "1.0+cu12")
    project.write(f"wheels/{name}", data)
    project.write("requirements.txt", f"-e libs/kernels\n./wheels/{name}\n")
    digest = project.json("lock", ".")["lock_digest"]
    project.commit()
    clone = project.clone("Zoë's work/my trainer")
    shutil.rmtree(project.path)
    assert "envbuilder make ." in clone.run("run", "--", "true", code=2).stderr
    smi = tiny.launcher.with_name("nvidia-smi")
    smi.write_text("#!/bin/sh\necho 'NVIDIA A10, 8.6, 580.95.05'\n")
    smi.chmod(0o755)
    theirs = {"CUDA_VISIBLE_DEVICES": None, "ENVBUILDER_TORCH_SOURCE": "pytorch"}
    assert clone.json("make", ".", "--locked", env=theirs)["lock_digest"] == digest
    assert not git(clone.path, "status", "--porcelain")
    code = "import kernels, private, datasets, os; print(kernels.__file__, os.environ['CC'], sep='\\n')"
    source, compiler = clone.python(code).splitlines()
    assert source == str(clone.path / "libs/kernels/src/kernels.py")
    assert compiler.startswith(str(tiny.home / ".local/share/envbuilder/envs/my-trainer-"))


def test_one_variable_puts_the_environment_on_a_scratch_disk(project, tiny):
    scratch = tiny.root / "scratch"
    project.run("make", ".", env={"ENVBUILDER_ENVS_DIR": scratch})
    assert project.python("import sys; print(sys.prefix)").startswith(str(scratch))
    project.run("make", ".", "--with", "datasets", "--build-only")  # it stays there without the variable
    assert project.python("import datasets; print(datasets.__file__)").startswith(str(scratch))
    assert not list(project.path.glob(".envbuilder/env-*"))

    twin = Project(tiny, shutil.copytree(project.path, tiny.root / "twin", symlinks=True))
    assert "moved or copied" in twin.run("run", "--", "true", code=2).stderr
    twin.run("make", ".", "--build-only")
    assert twin.python("import trainer; print(trainer.__file__)") == str(twin.path / "src/trainer.py")
    assert project.python(STEPS) == "1"

    shutil.rmtree(scratch)  # as a purge does
    assert "holds no environment" in project.run("run", "--", "true", code=2).stderr


def test_a_package_installed_by_hand_is_named_with_the_line_that_keeps_it(project):
    project.run("make", ".", "--build-only")
    for name, marks in (("datasets", ["REQUESTED"]), ("helper", [])):
        for file in ("METADATA", *marks):
            project.write(
                f".envbuilder/env/{SITE}/{name}-1.0.dist-info/{file}", packages.metadata(name, "1.0")
            )
    said = project.run("make", ".", "--build-only").stderr
    assert "datasets 1.0, helper 1.0" in said
    assert said.index("envbuilder make . --with datasets==1.0\n") < said.index("Install the")
    project.run("make", ".", "--with", "datasets==1.0", "--build-only")
    assert project.python("import datasets; print(datasets.__version__)") == "1.0"


@pytest.mark.parametrize(
    ("files", "code", "said"),
    [
        ({"README.md": "Hello"}, 2, "has no file that says what it needs"),
        (
            {"requirements.txt": "torch==2.8.0", "environment.yml": "dependencies: [pytorch=2.4]"},
            1,
            "txt:1) and",
        ),
        ({"pyproject.toml": "[tool.envbuilder]\ntroch = '2.4'"}, 2, "Did you mean torch?"),
        ({"pyproject.toml": "[tool.envbuilder]\ntorch = 2.10"}, 2, "in quotes"),
        (
            {"requirements.txt": "peft", "conda-lock.yml": "version: 1\npackage: []"},
            2,
            "not a lock that envbuilder",
        ),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tiny, files, code, said):
    project = Project(tiny, "bad")
    for name, text in files.items():
        project.write(name, text)
    assert said in project.run("make", ".", code=code).stderr
    assert {name: (project.path / name).read_text() for name in os.listdir(project.path)} == files
    assert not tiny.server.requests


def test_a_project_that_cannot_be_installed_can_be_left_out_and_its_checks_still_run(project, tiny):
    project.describe("torch==2.4.1", "peft", more='[tool.envbuilder]\ncheck = "smoke.py"\n')
    project.write("tools/backend.py", "raise SystemExit('Multiple top-level packages discovered')")
    project.write("smoke.py", "import peft")
    said = project.run("make", ".", code=1).stderr
    assert all(part in said for part in ("Multiple top-level", "--without trainer")), said
    Project(tiny, "work/trainer/src").run("make", "--without", "trainer")
    project.write("smoke.py", "import trainer")
    assert "script:smoke.py" in tiny.run("certify", project.path, code=1).stdout
