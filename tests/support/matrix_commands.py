import json
import sys
from types import SimpleNamespace

import pytest

from envbuilder.cli.main import main
from envbuilder.matrix import load_matrix
from envbuilder.support import ci_log


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """`envbuilder matrix ...` in this process, for commands that start no child."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    for name in (*ci_log.VARIABLES, "ENVBUILDER_TORCH_SOURCE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["envbuilder", "matrix", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, out + err
        return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture(scope="session")
def stacks():
    return load_matrix().rows()
