import pytest

from envbuilder.install.wheel_cache import build_key
from envbuilder.lock.file import read_lock
from envbuilder.lock.ops import load_ops
from envbuilder.matrix import load_matrix
from envbuilder.support.errors import BadInput, Refused
from tests.lock.test_file import STORED

STACK = load_matrix().stack("torch2.4.1-cu121-cuda12.4-py3.11")


def test_ops_add_to_the_checked_three():
    settings = load_ops().settings(STACK, ["Fused-Lamb, cpu_lion"], native=False)
    assert settings.names == ("async_io", "cpu_adam", "cpu_lion", "fused_adam", "fused_lamb")
    assert settings.cpu == "x86-64-v3"


def test_all_is_every_op_that_is_not_refused():
    table = load_ops()
    for stack in load_matrix().rows():
        names = table.settings(stack, ["all"], native=False).names
        assert set(table.always) < set(names)
        for name in table.ops.keys() - names:
            with pytest.raises(Refused, match=f"{name} cannot be built"):
                table.settings(stack, [name], native=False)


def test_an_unknown_op_lists_the_known():
    with pytest.raises(BadInput) as caught:
        load_ops().settings(STACK, ["fused_adma"], native=False)
    assert "fused_adam" in caught.value.hint


def test_the_build_key_changes_with_what_affects_the_ops_and_nothing_else():
    lock = read_lock(STORED)

    def key(**update):
        changed = lock.model_copy(update=update)
        return build_key(changed, next(package for package in changed.python if package.name == "deepspeed"))

    def other(packages, name):
        return tuple(p.model_copy(update={"sha256": "0" * 64}) if p.name == name else p for p in packages)

    keys = [
        key(python=other(lock.python, name)) for name in ("torch", "deepspeed", "nvidia-cuda-runtime-cu12")
    ]
    keys += [key(conda=other(lock.conda, name)) for name in ("python", "cuda-version")]
    keys += [
        key(ops=lock.ops.model_copy(update=u)) for u in ({"names": ("x",)}, {"cpu": "native"}, {"recipe": 2})
    ]
    keys += [key(stack=lock.stack.model_copy(update={"gpus": ("8.6",)})), key()]
    assert len(set(keys)) == len(keys)
    assert key(python=other(lock.python, "fsspec")) == key(python=other(lock.python, "bitsandbytes")) == key()
