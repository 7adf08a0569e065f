"""The real torch 2.4 pack, run by another user with no network and no Python on PATH."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(os.getuid() != 0, reason="becoming another user needs root"),
]
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ANOTHER_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def envbuilder(*arguments):
    command = [sys.executable, "-m", "envbuilder", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_it_reaches_compiled():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o777)
        envbuilder("lock", "--torch", "2.4", "--cuda", "12.4", "--with", "crcmod", "--out", root / "packer")
        packed = envbuilder("pack", root / "packer", "--out", root / "stack.run")
        assert packed["bytes"] < 4e9
        (root / "bin").mkdir()
        for program in Path("/usr/bin").iterdir():
            if not any(word in program.name for word in ("python", "gcc", "g++", "pip")):
                (root / "bin" / program.name).symlink_to(program)
        there = [*OFFLINE, *ANOTHER_USER, shutil.which("env"), "-i", f"PATH={root}/bin", f"HOME={root}/out"]
        done = subprocess.run(
            [*there, "./stack.run", "--out", "out", "--json"], cwd=root, stdout=subprocess.PIPE
        )
        certificate = json.loads(done.stdout)
        assert (certificate["level"], certificate["lock_digest"]) == ("compiled", packed["lock_digest"])
        use = "import crcmod._crcfunext, crcmod.predefined as p; assert p.mkCrcFun('crc-32')(b'a') == 0xe8b7be43"
        subprocess.run(
            [*there, "out/envbuilder", "run", "out", "--", "python", "-c", use], cwd=root, check=True
        )
        assert subprocess.run(["grep", "-rqF", root / "packer", f"{root}/out/env/"]).returncode == 1
