import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.lock.model import CondaPackage, Lock, PythonPackage
from envbuilder.lock.ops import load_ops
from envbuilder.lock.pins import format_pins, pins_path
from envbuilder.matrix import Extras
from envbuilder.support.paths import matrices_dir
from envbuilder.sweep import rows
from tests.support.certificates import A100, H100, certificate, save


def ids(cli, *arguments):
    return cli("list", *arguments, "--format", "ids").out.split()


def test_github_gets_one_line_in_which_every_value_is_a_string(cli, stacks):
    out = cli("list", "--format", "github").out
    found = json.loads(out)["include"]
    assert out.count("\n") == 1
    assert [row["id"] for row in found] == [stack.id for stack in stacks]
    assert {type(value) for row in found for value in row.values()} == {str}


def test_plain_patterns_match_whole_parts(cli):
    assert {row.split("-")[0] for row in ids(cli, "Torch2.1")} == {"torch2.1.2"}
    assert {row.split(".")[1] for row in ids(cli, "torch2.1?.*")} >= {"10", "16"}
    assert ids(cli, "torch2.4.1-cu121-cuda12.4-py3.11") == ["torch2.4.1-cu121-cuda12.4-py3.11"]
    assert "No row matches 'py9'" in cli("list", "torch2.4", "py9", code=2).err


@settings(derandomize=True, max_examples=60, database=None)
@given(st.integers(0, 300), st.integers(1, 40))
def test_shards_cover_every_row_once_and_evenly(size, count):
    everything = [str(number) for number in range(size)]
    shards = [rows.choose(everything, (), f"{number + 1}/{count}") for number in range(count)]
    assert [row for shard in shards for row in shard] == everything
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_bad_shard_is_refused(cli, shard):
    assert "K/N" in cli("list", "--shard", shard, code=2).err


def test_more_rows_than_github_takes_are_refused_not_cut(cli, tmp_path):
    sets = ", ".join(f"set{number}: []" for number in range(257))
    (tmp_path / "team.yml").write_text(f"axes: {{torch: 2.10}}\nextras: {{{sets}}}\n")
    for command in (["list", "--format", "github"], ["ci", "github"]):
        assert "--shard 1/2" in cli(*command, "--matrix", "team.yml", code=2).err
    half = cli("list", "--matrix", "team.yml", "--shard", "2/2", "--format", "github").json()["include"]
    assert len(half) == 129
    assert half[0]["torch"].startswith("2.10")


def test_a_gpu_narrows_the_rows_and_joins_their_targets(cli, stacks, tmp_path):
    found = cli("list", "--gpu", "v100", "--json").json()
    assert 0 < len(found) < len(stacks)
    assert all("7.0" in row["gpus"] and "--gpu 7.0," in row["command"] for row in found)
    (tmp_path / "team.yml").write_text("axes: {torch: 2.8, gpu: [a100, h100]}")
    assert [row[-4:] for row in ids(cli, "--matrix", "team.yml", "--gpu", "h100")] == ["sm90"]


def test_a_row_is_done_only_for_its_digest_and_gpu(cli, stacks, tmp_path, monkeypatch):
    stack, matrices = stacks[0], shutil.copytree(matrices_dir(), tmp_path / "matrices")
    monkeypatch.setenv("ENVBUILDER_MATRICES_DIR", str(matrices))
    common = {"name": "a", "version": "1", "url": "https://example.com/a", "sha256": "0" * 64}
    lock = Lock(
        stack=stack,
        extras=Extras(),
        ops=load_ops().settings(stack, (), native=False),
        conda=[CondaPackage(**common, filename="a-1-0.conda", subdir="noarch", md5="")],
        python=[PythonPackage(**common, filename="a-1-py3-none-any.whl")],
    )
    pins = pins_path(stack.id)
    pins.parent.mkdir(exist_ok=True)
    pins.write_text(format_pins(lock))

    def left(*flags):
        return ids(cli, stack.id, "--skip-done", "old", *flags)

    save(tmp_path / "old/h100.json", certificate(stack, gpu=H100, digest=lock.digest))
    assert left("--gpu", "h100") == left("--gpu", "9.0") == left() == []
    assert left("--gpu", "h200") == left("--gpu", "a100") == left("--gpu", "h100,a100") == [stack.id]
    with monkeypatch.context() as later:
        later.setattr("envbuilder.certificate.evidence.CHECK_SET", 99)
        assert left("--gpu", "h100") == [stack.id]
    pins.write_text(format_pins(lock).replace("0" * 64, "1" * 64))
    assert left("--gpu", "h100") == [stack.id]
    pins.write_text(format_pins(lock))
    save(tmp_path / "old/a100.json", certificate(stack, gpu=A100, digest=lock.digest, failing="zero3"))
    assert left("--gpu", "a100") == [stack.id]


def test_passed_keeps_the_rows_at_the_level(cli, stacks, tmp_path):
    for stack, how in zip(stacks, ({"gpu": H100}, {}, {"failing": "ddp"}), strict=False):
        save(tmp_path / f"done/{stack.id}/certificate.json", certificate(stack, **how))
    assert ids(cli, "--passed", "done") == [stacks[0].id, stacks[1].id]
    assert ids(cli, "--passed", "done", "--require", "certified") == [stacks[0].id]
