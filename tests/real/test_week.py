"""A week in a project on the real torch 2.4 stack, as docs/tutorial.md tells it, and a broken venv mended."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from envbuilder.lock.file import read_lock

ROOT = Path(__file__).parents[2]
# The checks take most of a make's time. So only the first make runs them, and the one that has nothing to do.
LAUNCHER = f"""#!/bin/sh
[ "$1" = make ] && [ -n "$SKIP_CHECKS" ] && set -- "$@" --build-only
exec {shlex.quote(sys.executable)} -m envbuilder "$@"
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a script, from the folder that the last one ended in, and gives all that it printed."""
    launcher, where = tmp_path / "bin/envbuilder", tmp_path / "where"
    launcher.parent.mkdir()
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)
    where.write_text(str(ROOT))
    env = {
        **os.environ,
        "PATH": f"{launcher.parent}:{os.environ['PATH']}",
        "XDG_DATA_HOME": str(tmp_path / "data"),
    }
    env |= {
        f"GIT_{who}_{what}": "test@example.com"
        for who in ("AUTHOR", "COMMITTER")
        for what in ("NAME", "EMAIL")
    }

    def run(script, code=0, **variables):
        script = script.replace("~/", f"{tmp_path}/") + f'\nprintf %s "$PWD" >{where}'
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["bash", "-ec", script], cwd=where.read_text(), env=env | variables, **options)
        print(done.stdout)
        assert done.returncode == code
        return done.stdout

    yield run
    shutil.rmtree(tmp_path)


def changes(said):
    return re.findall(r"(?m)^  (added|removed|moved) +(\S+) [^,\n]*$", said)


@pytest.mark.slow
def test_the_tutorial(shell, tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())
    get, make, train, edit, add, remove, commit, clone = blocks
    shell(get)
    assert re.search(r"Level: (compiled|certified)", shell(make))
    losses = [float(loss) for loss in re.findall(r"step \d: loss ([\d.]+)", shell(train))]
    assert (len(losses), losses) == (5, sorted(set(losses), reverse=True))
    assert re.search(r"(?s)8 steps.*Nothing has changed", shell(edit))
    assert changes(shell(add, SKIP_CHECKS="1")) == [("added", "tabulate")]
    assert changes(shell(remove)) == [("removed", "tabulate"), ("moved", "termcolor")]
    assert "out of date" in shell("envbuilder run -- true", code=1)
    shell(commit)
    assert shell("git show --name-only --diff-filter=A --format=") == "conda-lock.yml\n"
    assert shell(clone, SKIP_CHECKS="1").endswith(
        "Zoë's copy/src/trainer/__init__.py\n"
    )  # and git said nothing
    checked = shell("envbuilder certify . --only lock,toolchain --json 2>/dev/null")
    assert json.loads(checked)["lock_digest"] == read_lock(tmp_path / "trainer/conda-lock.yml").digest


@pytest.mark.sweep
def test_a_broken_venv_goes_through_certify_and_its_command_to_a_pass(shell, tmp_path):
    uv = shlex.quote(find_uv_bin())
    shell(
        f"cd ~/ && {uv} venv -q --python {shlex.quote(sys.executable)} venv\n"
        f"{uv} pip install -q --python venv torch==2.4.1 deepspeed==0.15.4 setuptools termcolor==2.0.1",
        UV_CACHE_DIR=str(tmp_path / "uv-cache"),
    )
    said = shell("envbuilder certify venv/bin/python", code=1)
    assert said.count("bitsandbytes") == 1
    command = said.splitlines()[-1].strip()
    assert command == "envbuilder make --from venv/bin/python"
    assert re.search(
        r"(?s)Compared with that interpreter.*bitsandbytes.*Level: (compiled|certified)", shell(command)
    )
    (lock,) = map(read_lock, tmp_path.glob("torch2.4.1-*/conda-lock.yml"))
    versions = {package.name: package.version for package in lock.python}
    assert (versions["deepspeed"], versions["termcolor"]) == ("0.15.4", "2.0.1")
