"""Every command gives a row the same level."""

import json

import pytest

from envbuilder.lock.file import read_lock
from tests.support.certificates import H100, certificate, save
from tests.support.tiny import ROW


@pytest.fixture
def stack(tiny_lock):
    return read_lock(tiny_lock).stack


def levels(tiny, code=0):
    """By `list`, `check` and `matrix report`."""
    tiny.run("matrix", "report", "--out", "report", code=code)
    report = json.loads((tiny.root / "report/report.json").read_text())
    return (
        next(row["level"] for row in tiny.json("list") if row["id"] == ROW),
        tiny.json("check", "--id", ROW)["level"],
        next(row["level"] for row in report["rows"] if row["id"] == ROW),
    )


def test_a_failure_on_a_gpu_outweighs_a_pass_on_the_cpu(tiny, stack):
    results = tiny.matrices / "results" / ROW
    save(results / "no-gpu.json", certificate(stack, day=2))
    save(results / "other.json", certificate(stack.model_copy(update={"numpy": "1.0"}), gpu=H100))
    assert set(levels(tiny)) == {"compiled"}
    save(results / "h100.json", certificate(stack, gpu=H100, failing="zero3"))
    assert set(levels(tiny)) == {"failed"}


def test_an_edited_level_is_never_repeated(tiny, stack):
    save(tiny.matrices / "results" / ROW / "no-gpu.json", certificate(stack) | {"level": "certified"})
    assert set(levels(tiny, code=2)) == {"untested"}
    assert "no-gpu.json claims the level certified" in (tiny.root / "report/report.json").read_text()


@pytest.mark.parametrize("flags", [[], ["--no-pins"]])
def test_a_moved_pin_ends_a_sweeps_pass(tiny, flags):
    command = ["matrix", "run", ROW, "--record", tiny.matrices, *flags]
    tiny.run(*command)
    assert "kept " in tiny.run(*command).stderr
    pins = tiny.matrices / f"pins/{ROW}.txt"
    moved = pins.read_text().replace("triton-3.0.0", "triton-3.0.1")
    assert moved != pins.read_text()
    pins.write_text(moved)
    tiny.server.close()  # so that only the old pass could be recorded
    assert "kept " not in tiny.run(*command, code=1).stderr
    assert pins.read_text() == moved
