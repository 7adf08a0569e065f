"""The driver and its supervisors, in a real Python with no stack, where small modules misbehave on purpose."""

import getpass
import json
import os
import shutil
import socket
from pathlib import Path

import pytest

from envbuilder.certificate.evidence import parse_certificate
from envbuilder.certify import plan, suite, targets
from envbuilder.certify.checks import CheckSpec
from envbuilder.support.errors import BadInput
from envbuilder.support.progress import Reporter

SEGFAULT = "import ctypes\ndef pin_memory():\n    ctypes.string_at(0)\n"


@pytest.fixture
def run_checks(tmp_path, monkeypatch, check_python, write):
    """Run checks of the test's own, from a copy of the checks' folder."""
    shutil.copytree(
        suite.CHECKS_DIR.parent, tmp_path / "inside", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(suite, "CHECKS_DIR", tmp_path / "inside/checks")

    def run(source, *names, **settings):
        write("inside/checks/own.py", source)
        specs = [CheckSpec(name, f"own.{name}", "python", **settings) for name in names]
        monkeypatch.setattr(plan, "choose", lambda **_: specs)
        return check_python(only=names)[1]

    return run


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_python_with_no_stack_fails_every_check_and_says_why(check_python):
    certificate, checks = check_python()
    assert certificate.level == "failed"
    assert (certificate.subject.kind, certificate.lock_digest) == ("interpreter", None)
    assert "torch, deepspeed" in checks["packages"].message
    assert checks["zero3"].message == "import torch: ModuleNotFoundError: No module named 'torch'"
    assert parse_certificate(certificate.to_json()) == certificate


def test_a_crash_in_the_shared_import_is_reported_by_each_check_that_needs_it(check_python, write, tmp_path):
    write("site/torch/__init__.py", "import os, signal\ndef load():\n    os.kill(os.getpid(), 11)\nload()")
    passing = write("fine.py", "")
    _, checks = check_python(only=["matmul", "zero2"], scripts=[passing])
    for name in ("matmul", "zero2"):
        assert checks[name].message.startswith("import torch: SIGSEGV in load (")
        assert checks[name].message.endswith("torch/__init__.py:3)")
        assert "Segmentation fault" in suite.log_file(tmp_path / "logs", name).read_text()
    assert checks["script:fine.py"].status == "passed"


def test_a_hang_in_the_shared_import_is_waited_for_once(check_python, write):
    write("site/torch/__init__.py", "compile = id")
    write("site/torch/_dynamo.py", "")
    write("site/deepspeed/__init__.py", "import time\ndef stuck():\n    time.sleep(600)\nstuck()")
    certificate, checks = check_python(only=["zero1", "zero2", "zero3"], time_limit=1)
    assert len(checks) == 3
    assert all("import deepspeed: timed out after 1 s in stuck" in check.message for check in checks.values())
    assert certificate.level == "failed"


def test_only_a_result_and_a_clean_exit_pass(run_checks):
    source = """
        import atexit, os, sys
        def good(context): return {"answer": 42}
        def silent(context): os._exit(0)
        def leaves(context): sys.exit(0)
        def nothing(context): return None
        def not_a_number(context): return {"error": float("nan")}
        def killed(context): os.kill(os.getpid(), 9)
        def at_exit(context):
            atexit.register(os.abort)
            return {}
    """
    checks = run_checks(
        source, "good", "silent", "leaves", "nothing", "not_a_number", "killed", "at_exit", finalize=True
    )
    assert [name for name, check in checks.items() if check.status == "passed"] == ["good"]
    assert checks["good"].details == {"answer": 42}
    assert checks["silent"].message == "the check exited with status 0 and gave no result"
    assert checks["killed"].message == "SIGKILL"
    assert checks["at_exit"].message == "SIGABRT as Python shut down"


def test_a_crashed_rank_is_named_and_its_waiting_peer_is_ended(run_checks):
    source = """
        import os, time
        def pin_memory(): os.kill(os.getpid(), 11)
        def offload(context):
            time.sleep(600) if context.rank == 0 else pin_memory()
    """
    check = run_checks(source, "offload", distributed=True)["offload"]
    assert check.message == "SIGSEGV in pin_memory ($CHECKS/own.py:3)"


def test_a_check_ends_its_leftovers_before_the_next_one_starts(run_checks, monkeypatch, tmp_path):
    monkeypatch.setattr(suite.host, "cores", lambda: 1)
    source = f"""
        import os, pathlib, subprocess
        note = pathlib.Path({str(tmp_path / "pid")!r})
        def first(context):
            left = note.exists() and os.path.exists("/proc/" + note.read_text())
            note.write_text(str(subprocess.Popen(["sleep", "600"], env={{}}, start_new_session=True).pid))
            return {{"left": left}}
        second = first
    """
    checks = run_checks(source, "first", "second")
    assert [check.details["left"] for check in checks.values()] == [False, False]
    assert not alive((tmp_path / "pid").read_text())


def test_each_check_has_its_own_session_and_empty_caches(run_checks):
    source = """
        import os
        def one(context):
            cache = os.environ["TORCH_EXTENSIONS_DIR"]
            found = os.listdir(cache)
            open(cache + "/built", "w").close()
            return {"leader": os.getsid(0) == os.getpid(), "found": found, "cache": cache}
        two = one
    """
    one, two = (check.details for check in run_checks(source, "one", "two").values())
    assert (one["leader"], one["found"], two["found"]) == (True, [], [])
    assert one["cache"] != two["cache"]


def test_the_callers_variables_cannot_weaken_a_check(check_python, write, monkeypatch, tmp_path):
    ambient = ("TRITON_INTERPRET", "DS_SKIP_CUDA_CHECK", "RANK", "SLURM_PROCID", "TORCHDYNAMO_DISABLE")
    for name in (*ambient, "PYTHONOPTIMIZE", "DS_ACCELERATOR", "HF_HOME"):
        monkeypatch.setenv(name, "1")
    seen = tmp_path / "seen.json"
    script = write(
        "look.py", f"import json, os\njson.dump(dict(os.environ), open({str(seen)!r}, 'w'))\nassert 0"
    )
    _, checks = check_python(only=["packages"], scripts=[script])
    assert "AssertionError" in checks["script:look.py"].message
    variables = json.loads(seen.read_text())
    assert not set(ambient) & variables.keys()
    assert (variables["DS_ACCELERATOR"], variables["HF_HOME"]) == ("cpu", "1")


def test_users_scripts(check_python, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a/helper.py", "")
    scripts = [
        write("a/my check.py", "import helper, os\nos.stat('a/helper.py')"),
        write("b/my check.py", "raise ValueError('no such data')"),
        write("crash.py", SEGFAULT + "pin_memory()"),
        write("hang.sh", "sleep 600"),
    ]
    _, checks = check_python(only=["packages"], scripts=scripts, time_limit=2)
    assert checks["script:my check.py"].status == "passed"
    assert checks["script:my check.py:2"].message.endswith("ValueError: no such data")
    assert checks["script:crash.py"].message.startswith("SIGSEGV in string_at")
    assert checks["script:hang.sh"].message.startswith("timed out after 2 s")


def test_scripts_saved_on_windows(check_python, tmp_path):
    (tmp_path / "check.PY").write_bytes(b"\xef\xbb\xbfprint(1)\r\n")
    _, checks = check_python(only=["packages"], scripts=[tmp_path / "check.PY"])
    assert checks["script:check.PY"].status == "passed"
    (tmp_path / "check.sh").write_bytes(b"set -e\r\nfalse\r\necho done\r\n")
    with pytest.raises(BadInput, match="Windows line endings"):
        check_python(scripts=[tmp_path / "check.sh"])


def test_a_program_that_exits_0_and_runs_nothing_is_failed(tmp_path, no_gpu):
    target = targets.interpreter(Path(shutil.which("true")))
    certificate = suite.certify(target, reporter=Reporter(), logs=tmp_path)
    assert certificate.level == "failed"
    assert all(check.message.startswith("no result") for check in certificate.checks)


def test_a_certificate_names_no_host_user_or_home(check_python, write, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "people" / "mcurie"))
    monkeypatch.setattr(getpass, "getuser", lambda: "mcurie")
    monkeypatch.setattr(socket, "gethostname", lambda: "radium7.example.com")
    message = (
        f"{os.environ['HOME']}/data of mcurie on radium7, /scratch/mcurie/x https://a:secret@example.com/"
    )
    certificate, checks = check_python(
        only=["packages"], scripts=[write("s.py", f"raise OSError({message!r})")]
    )
    assert "~/data of USER on HOST, /scratch/USER/x" in checks["script:s.py"].message
    assert not [word for word in ("mcurie", "radium7", "secret") if word in certificate.to_json()]


def test_an_interpreter_is_left_as_it_was(check_python, write, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    write("site/torch/__init__.py", "open(__file__ + '.imported', 'w').close()")
    check_python(only=["matmul"])
    assert sorted(os.listdir(tmp_path / "site/torch")) == ["__init__.py", "__init__.py.imported"]


def test_a_failure_names_its_first_cause(run_checks):
    source = """
        def load(depth):
            try:
                return load(depth - 1) if depth else {}.accelerator
            except Exception as error:
                raise RuntimeError("Could not import module") from error
        def lazy(context): load(3)
    """
    assert run_checks(source, "lazy")["lazy"].message.startswith("AttributeError: 'dict' object has no")
