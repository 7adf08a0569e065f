"""Using a made environment: what a job, a shell and the checks see."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from envbuilder.inside import activation
from envbuilder.install import replaced
from tests.support import packages
from tests.support.tiny import Tiny


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_lock):
    """No test changes it."""
    tiny = Tiny(tmp_path_factory.mktemp("used"))
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    tiny.server.close()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tiny.root / "venv"], check=True)
    return tiny


def shell(tiny, program, script, **variables):
    done = subprocess.run(
        [*program.split(), "-c", script],
        cwd=tiny.root,
        env={**tiny.env, **variables},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


JOB = """
import os, subprocess, sys
print("started", flush=True)
input()
import torch
show = "import torch; print(torch.__version__)"
children = [subprocess.check_output([python, "-c", show], text=True).strip() for python in (sys.executable, "python")]
print(torch.__version__, *children)
"""


def test_running_jobs_keep_their_files_and_the_space_comes_back(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out", "--build-only")
    old = (tiny.root / "out/env").resolve()
    (tiny.root / "job.py").write_text(JOB)
    late = "echo started; read go; echo | python job.py | tail -1"
    commands = [
        [tiny.root / "out/env/bin/python", "job.py"],
        [tiny.launcher, "run", "out", "--", "sh", "-c", late],
        ["bash", "-c", f". out/activate; {late.replace('read go', 'head -1 >/dev/null')}"],
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen(command, cwd=tiny.root, env=tiny.env, **pipes) for command in commands]
    assert [job.stdout.readline() for job in jobs] == ["started\n"] * 3
    done = tiny.run("make", "--out", "out", "--torch", "2.8", "--update", "--build-only")
    assert old.name in done.stderr
    for job in jobs:
        assert replaced.why_kept(old)
        assert job.communicate("\n")[0] == "2.4.1 2.4.1 2.4.1\n"
    tiny.run("make", "--out", "out", "--build-only")
    assert old.is_symlink()  # for a Jupyter kernel that has saved its path
    assert old.resolve() == (tiny.root / "out/env").resolve()


def test_a_job_on_another_node_is_known_by_its_lock_or_given_time(tmp_path, monkeypatch):
    prefix = tmp_path / "env-000000"
    (prefix / activation.METADATA).mkdir(parents=True)
    (prefix / activation.IN_USE).touch()
    replaced.mark(prefix)
    monkeypatch.setattr(replaced, "_is_local", lambda _: False)
    assert "another node" in replaced.why_kept(prefix)
    later = time.time() + (replaced.KEPT_DAYS + 1) * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    held = activation.hold(prefix)  # by a process that does not run in it, as far as this node sees
    assert "is using it" in replaced.why_kept(prefix)
    os.close(held)
    assert replaced.why_kept(prefix) is None


def test_the_compiler_has_one_name_however_python_is_started(made):
    show = """-c 'import os, sys; print(os.environ["CXX"], sys.prefix)'"""
    ways = ["envbuilder run out -- python", "out/env/bin/python", "$(realpath out/env)/bin/python"]
    script = "; ".join(f"{way} {show}" for way in (*ways, '. out/activate; echo "$CXX" >&2; python'))
    real = (made.root / "out/env").resolve()
    assert shell(made, "bash --norc -i", script) == [f"{real}/bin/g++ {real}"] * 4


def test_a_prompt_follows_the_next_make_and_a_script_does_not(made):
    script = ". out/activate; command -v python"
    assert shell(made, "bash --norc -i", script) == [f"{made.root}/out/env/bin/python"]
    assert shell(made, "bash", script) == [f"{(made.root / 'out/env').resolve()}/bin/python"]


@pytest.mark.parametrize("program", ["bash", "sh", *(["zsh"] if shutil.which("zsh") else [])])
@pytest.mark.parametrize("order", [("out", "venv/bin"), ("venv/bin", "out")])
def test_activation_nests_with_a_venv_and_shows_in_the_prompt(made, program, order):
    outer = "envbuilder_deactivate" if (program, order[0]) == ("sh", "out") else "deactivate"
    show = 'echo "$PS1|$PATH|${CC-}|${VIRTUAL_ENV-}"'
    steps = ["set -eu; PS1='$ '", *(f". {folder}/activate" for folder in order), "deactivate", outer]
    lines = shell(made, program, "; ".join(f"{step}; {show}" for step in steps))
    assert lines == lines[::-1]
    assert len(set(lines)) == 3
    assert lines[1 + order.index("out")].startswith("(out) $ |")
    assert lines[2].split("|")[1].startswith(f"{made.root}/{order[1]}")


def test_a_check_script_runs_every_time_with_the_users_pythonpath(tiny, tiny_lock):
    (tiny.root / "src").mkdir()
    (tiny.root / "src/mine.py").write_text("pass")
    (tiny.root / "smoke.sh").write_text("python -B -c 'import mine'\n")
    command = ["make", "--lock", tiny_lock, "--out", "out", "--check", "smoke.sh", "--junit", "junit.xml"]
    tiny.run(*command, env={"PYTHONPATH": "src"})
    (tiny.root / "src/mine.py").write_text("raise SystemExit('broken')")
    tiny.run(*command, env={"PYTHONPATH": "src"}, code=1)
    assert "<failure" in (tiny.root / "junit.xml").read_text()


def test_a_package_on_pythonpath_fails_the_checks_by_name(tiny, tiny_lock):
    tiny.run("make", "--lock", tiny_lock, "--out", "out")
    (tiny.root / "module/hjson").mkdir(parents=True)
    (tiny.root / "module/hjson/__init__.py").write_text("raise ImportError('built for another Python')")
    certificate = tiny.json("make", "--out", "out", env={"PYTHONPATH": tiny.root / "module"}, code=1)
    assert (
        "PYTHONPATH hides the locked packages with its own: hjson in " in certificate["checks"][0]["message"]
    )
    assert tiny.json("make", "--out", "out")["level"] == "compiled"


def test_an_unactivated_python_loads_its_own_cuda_libraries_after_module_load(made, tmp_path):
    (tmp_path / "libcudart.so.12").touch()
    theirs = ":".join(filter(None, [str(tmp_path), made.env.get("LD_LIBRARY_PATH")]))
    script = (
        """echo 'print(open("/proc/self/environ").read().replace(chr(0), chr(10)))' | out/env/bin/python"""
    )
    (at_start,) = (line for line in shell(made, "sh", script, LD_LIBRARY_PATH=theirs) if "LD_LIB" in line)
    assert at_start.endswith(f"/nvidia/cuda_runtime/lib:{theirs}")


def test_a_conda_packages_own_variables_are_set_but_not_its_compilers(tiny):
    scripts = {
        "java": 'export JAVA_HOME="$CONDA_PREFIX/lib/it\'s jvm"; echo noise',
        "cc": "export CC=icc OTHER=1",
    }
    files = {f"etc/conda/activate.d/{name}.sh": text for name, text in scripts.items()}
    tiny.server.add_conda(packages.conda("openjdk", "21", files))
    (tiny.root / "environment.yml").write_text("dependencies: [openjdk]")
    tiny.run("make", "--torch", "2.4", "-r", "environment.yml", "--out", "out", "--build-only")
    real, show = (tiny.root / "out/env").resolve(), 'echo "${JAVA_HOME-}|${CC-}|${OTHER-}"'
    lines = shell(tiny, "sh", f". out/activate; {show}; deactivate; {show}")
    assert lines == [f"{real}/lib/it's jvm|{real}/bin/gcc|", "||"]


def test_caches_move_when_home_cannot_be_written(made, tmp_path):
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    seen = [
        json.loads(
            made.run("run", "out", "python", "-c", code, env={"HOME": home, "TMPDIR": tmp_path}).stdout
        )
        for home in ("/proc/self", made.home)  # not even root can write in the first
    ]
    assert seen[0]["HOME"] == "/proc/self"
    for name in ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        assert seen[0][name].startswith(f"{tmp_path}/")
        assert name not in seen[1]
