import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.support import process
from envbuilder.support.errors import Refused, Unavailable
from envbuilder.support.progress import printable
from envbuilder.support.redact import redact

ESCAPER = "import subprocess, time; print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid, flush=True)"


def gone(pid):
    path = Path(f"/proc/{int(pid)}/environ")
    try:
        return not path.read_bytes()
    except OSError:
        return True


@pytest.mark.parametrize(("then", "timed_out"), [("", False), ("; time.sleep(60)", True)])
def test_no_descendant_outlives_its_job(then, timed_out):
    finished = process.run([sys.executable, "-c", ESCAPER + then], timeout=2 if timed_out else 60)
    assert finished.timed_out == timed_out
    assert gone(finished.output)


def test_the_first_error_stops_the_other_tasks():
    pids = []

    def fail():
        while not pids:
            time.sleep(0.01)
        raise Refused("first")

    with pytest.raises(Refused, match="first"):
        process.together(
            [lambda: process.run(["sh", "-c", "echo $$; exec sleep 600"], on_line=pids.append), fail]
        )
    assert gone(pids[0])


def test_a_missing_program_is_a_message():
    with pytest.raises(Unavailable, match="no-such-program"):
        process.run(["no-such-program"])


@settings(derandomize=True, max_examples=100)
@given(st.from_regex(r"[A-Z0-9][A-Z0-9%@:_-]{5,20}", fullmatch=True))
def test_credentials_in_addresses_are_hidden(secret):
    for url in (
        f"https://me:{secret}@example.com/x",
        f"https://example.com/t/{secret}/x",
        f"https://example.com/x?token={secret}",
    ):
        shown = redact(f"cannot fetch `{url}` today")
        assert secret not in shown
        assert "example.com" in shown


def test_ordinary_text_is_left_alone_and_control_codes_are_not():
    text = "/data/t/my-folder/env git+ssh://git@example.com/a.git pad_token=None"
    assert printable(f"\x1b{text}\x07") == text
