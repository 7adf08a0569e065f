"""Nothing of one machine reaches git, and no command enters an environment that is not the lock's."""

import shutil
import subprocess

import pytest

from tests.support import packages
from tests.support.projects import Project, git


@pytest.mark.parametrize(("out", "ignore"), [("my-env", None), (".", None), ("a[1]", "*.log\n")])
def test_git_add_takes_the_lock_alone(tiny, tiny_lock, out, ignore):
    project = Project(tiny, "repository")
    git(project.path, "init", "-q")
    theirs = project.write(f"{out}/.gitignore", ignore) if ignore else None
    project.run("make", "--lock", tiny_lock, "--out", out, env={"ENVBUILDER_ENVS_DIR": tiny.root / "envs"})
    names = [name.rpartition("/")[2] for name in project.commit()]
    assert names == [".gitignore"] * bool(ignore) + ["conda-lock.yml"]
    assert not theirs or theirs.read_text() == ignore


def test_a_copied_activate_enters_nothing_and_a_replaced_lock_is_noticed(tiny, tiny_lock):
    def activate(shell, folder):
        script = f'. {folder}/activate; echo "$? ${{ENVBUILDER_PREFIX:+in}}"'
        return subprocess.run(
            [shell, "-c", script], cwd=tiny.root, env=tiny.env, capture_output=True, text=True
        )

    tiny.run("make", "--lock", tiny_lock, "--out", "out", "--build-only")
    shutil.copytree(tiny.root / "out", tiny.root / "copy", symlinks=True)
    for shell in filter(shutil.which, ("sh", "bash", "zsh")):
        assert (activate(shell, "out").stdout, activate(shell, "out").stderr) == ("0 in\n", "")
        assert activate(shell, "copy").stdout == "1 \n"

    lock = tiny.root / "out/conda-lock.yml"
    lock.write_bytes(lock.read_bytes().replace(b"\n", b"\r\n"))
    tiny.run("run", "out", "--", "true")
    tiny.run("lock", "--torch", "2.4", "--with", "peft", "--out", "theirs")
    shutil.copy(tiny.root / "theirs/conda-lock.yml", lock)
    assert "conda-lock.yml has changed" in tiny.run("run", "out", "--", "true", code=1).stderr
    assert "conda-lock.yml has changed" in activate("sh", "out").stderr
    assert "added    peft 1.0" in tiny.run("make", "--out", "out", "--build-only").stderr
    tiny.run("run", "out", "--", "python", "-c", "import peft")


@pytest.mark.parametrize("kilobytes", [2, 5000])
def test_a_rebuilt_local_wheel_is_noticed(tiny, kilobytes):
    def build(number):
        source = f"BUILD = {number}\n#{'x' * 1000 * kilobytes}\n"
        return project.write(*packages.wheel("private", "1.0", files={"private.py": source}))

    project = Project(tiny, "project")
    project.write("requirements.txt", f"torch==2.4.1\n./{build(1).name}\n")
    make = ["make", "-r", "requirements.txt", "--out", "out", "--build-only"]
    project.run(*make)
    build(1)
    project.run("run", "out", "true")
    build(2)
    assert ".whl has changed" in project.run("run", "out", "true", code=1).stderr
    assert ".whl has changed" in project.run(*make, "--locked", code=1).stderr
    assert "private 1.0 (another file)" in project.run(*make).stderr
    assert project.run("run", "out", "python", "-c", "import private; print(private.BUILD)").stdout == "2\n"
