"""A package with no known history is taken from the day of the program's file."""

import os
import subprocess
import sys

import pytest

from envbuilder.diagnose import explain
from tests.diagnose.test_reasoning import SITE, raised
from tests.support.packages import wheel
from tests.support.server import Server

GONE = f"ImportError: cannot import name 'step' from '{{0}}' ({SITE}/{{0}}/__init__.py)"
RELEASES = {"1.0": ("2021", ""), "1.1": ("2022", "step = 1"), "2.0": ("2024", "")}


@pytest.mark.slow
def test_the_line_mends_a_clone_and_does_nothing_without_one(tmp_path):
    project, server = tmp_path / "my project", Server()
    project.mkdir()
    (project / "train.py").write_text("from old_sim import step\n")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", "pip>=26"], check=True)
    for version, (year, code) in RELEASES.items():
        server.add(wheel("old_sim", version, files={"old_sim/__init__.py": code}), f"{year}-01-01T00:00:00Z")
    settings = {
        "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}",
        "PIP_INDEX_URL": f"{server.url}/simple",
        "GIT_COMMITTER_DATE": "2022-06-01T12:00:00+02:00",
    }

    def run(line):
        return subprocess.run(line, shell=True, cwd=project, env=settings, capture_output=True, text=True)

    try:
        run("pip install old-sim")
        line = explain(run("python train.py").stderr).pip
        assert run(line).returncode
        assert run("pip freeze").stdout.strip().endswith("==2.0")
        run("git init && git add . && git -c user.name=a -c user.email=a@example.org commit -m start")
        assert run(line).returncode == 0
        assert run("python train.py").returncode == 0
    finally:
        server.close()


@pytest.mark.parametrize("module", ["apex", "flash_attn", "transformers"])
def test_a_package_that_is_compiled_foreign_to_pypi_or_known_is_not_moved_by_date(module):
    assert "uploaded-prior-to" not in explain(raised(GONE.format(module))).fix


def test_a_librarys_file_has_no_day():
    assert "uploaded-prior-to" in explain(raised(GONE.format("old_sim"))).pip
    assert (
        "uploaded-prior-to" not in explain(raised(GONE.format("old_sim"), "tool/a.py <module> import x")).fix
    )


def test_a_python_without_pip_26_gets_a_sentence():
    answer = explain(raised(GONE.format("old_sim")).replace("python3.11", "python3.8"))
    assert answer.pip is None
    assert "--exclude-newer DAY" in answer.fix


def test_a_path_with_shell_syntax_is_not_printed():
    log = raised(GONE.format("old_sim"), "/job/$(date)/a.py <module> import x")
    assert "$(date)" not in explain(log).fix
