import json
import shutil
import signal
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from envbuilder.certificate.evidence import read_certificate
from envbuilder.certificate.model import SCHEMA_FILE


def test_a_failed_interpreter_gives_one_document_junit_and_exit_1(command, tmp_path):
    out = tmp_path / "out"
    done = command(
        sys.executable, "--json", "--out", out, "--junit", out / "junit.xml", PYTHONPROFILEIMPORTTIME="1"
    )
    assert done.returncode == 1
    document = json.loads(done.stdout)
    jsonschema.validate(document, json.loads(SCHEMA_FILE.read_text()))
    assert (document["level"], document["lock_digest"]) == ("failed", None)
    assert read_certificate(out / "certificate.json").level == "failed"
    assert len(ElementTree.parse(out / "junit.xml").findall(".//failure")) > 20
    assert "No module named 'torch'" in (out / "logs/checks/zero2.log").read_text()

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"rattler", "uv", "conda_lock", "docker", "oras", "requests", "yaml", "jinja2"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["no-such-thing"], "does not exist"),
        ([""], "does not exist"),
        ([Path(__file__)], "is not a Python interpreter"),
        ([Path(__file__).parent], "neither conda-lock.yml nor bin/python"),
        ([sys.executable, "--check", "absent.py"], "absent.py is not a file"),
        ([sys.executable, "--only", "zero22"], "Choose from: zero2"),
        ([sys.executable, "--only", "fused-adam"], "needs a GPU"),
    ],
)
def test_bad_input_exits_2_and_keeps_the_last_certificate(command, tmp_path, stored_file, arguments, said):
    kept = Path(shutil.copy(stored_file, tmp_path / "certificate.json"))
    done = command(*arguments, "--out", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert kept.read_bytes() == stored_file.read_bytes()


def test_out_does_not_replace_another_programs_file(command, write, tmp_path):
    theirs = write("certificate.json", '{"tls": true}')
    assert command(sys.executable, "--out", tmp_path).returncode == 2
    assert theirs.read_text() == '{"tls": true}'


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_no_pass_and_no_process(command, write, tmp_path, stored_file, stop, status):
    def soon(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
        return condition()

    shutil.copy(stored_file, tmp_path / "certificate.json")
    note = tmp_path / "pid"
    script = write("wait.sh", f"echo $$ > {note}.new; mv {note}.new {note}; exec sleep 600")
    arguments = (sys.executable, "--only", "packages", "--check", script, "--out", tmp_path)
    running = command(*arguments, wait=False, TMPDIR=str(tmp_path))
    assert soon(note.exists)
    running.send_signal(stop)
    assert running.wait(30) == status
    assert not (tmp_path / "certificate.json").exists()
    assert read_certificate(tmp_path / "logs/previous-certificate.json").level == "compiled"
    program = Path("/proc", note.read_text().strip(), "exe")
    assert soon(lambda: not program.exists())
