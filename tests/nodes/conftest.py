import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from envbuilder.support.paths import PACKAGE
from tests.support import nodes as hosts


@pytest.fixture(scope="module")
def nodes():
    if reason := hosts.missing():
        pytest.skip(reason)
    with hosts.Nodes() as running:
        yield running


@pytest.fixture
def certify(nodes, tmp_path):
    """`envbuilder certify` on the login node. It asserts that nothing is left running, and no host is named."""
    (tmp_path / "hostfile").write_text("".join(f"{name} slots=1\n" for name in hosts.NAMES))

    def start(folder, *flags, env=None, within=()):
        command = [sys.executable, "-m", "envbuilder", "certify", folder, "--json", "--out", "out", *flags]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        env = {**nodes.env, "HOME": str(tmp_path), "PYTHONPATH": str(PACKAGE.parent), **(env or {})}
        command = [*nodes.enter("head"), *within, *map(str, command)]
        return subprocess.Popen(command, cwd=tmp_path, env=env, text=True, stdin=subprocess.DEVNULL, **pipes)

    def finish(running, code=0):
        out, err = running.communicate(timeout=1500)
        assert "Traceback" not in err, err
        assert running.returncode == code, out + err
        hosts.until(lambda: not nodes.jobs(), 60)
        assert [word for word in (*hosts.NAMES, "10.8.0", "10.9.0") if word in out] == []
        document = json.loads(out)
        checks = {check["name"]: check for check in document.get("checks", ())}
        return SimpleNamespace(json=document, checks=checks, err=err)

    def run(folder, *flags, code=0, **options):
        return finish(start(folder, *flags, **options), code)

    run.start, run.finish = start, finish
    return run
