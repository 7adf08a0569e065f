"""The checks of compiled extras, on real shared libraries beside a torch that is only its library."""

import sys
from types import SimpleNamespace

import pytest

from envbuilder.inside.checks import binaries
from envbuilder.inside.checks.context import Context, Failure
from tests.support.libraries import NEW_ABI, OLD_ABI, library


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, files):
        for file, content in {
            **files,
            f"{name}-1.0.dist-info/METADATA": f"Name: {name}\nVersion: 1.0\n".encode(),
        }.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_bytes(content)
        (tmp_path / f"{name}-1.0.dist-info/RECORD").write_text("".join(f"{file},,\n" for file in files))
        return Context("cuda", {"gpus": ["8.6", "9.0"]}, (), 1, tmp_path)

    install("torch", {"torch/lib/libc10.so": library(defines=(OLD_ABI,))})
    torch = SimpleNamespace(__version__="2.4.1", version=SimpleNamespace(cuda="12.1"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(binaries, "package_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return install


@pytest.mark.parametrize(
    ("built", "said"),
    [
        ({"uses": (NEW_ABI,)}, f"another torch than 2.4.1: _C.so has the undefined symbol: {NEW_ABI}"),
        ({"needs": ("libcudart.so.13",)}, "CUDA 13, and torch for CUDA 12: _C.so"),
        ({"needs": ("libcudart.60cfec8e.so.11.0",)}, "CUDA 11"),
    ],
)
def test_a_library_for_another_stack_is_named_though_nothing_imports_it(install, built, said):
    context = install("unknown", {"unknown/deep/_C.so": library(**built)})
    with pytest.raises(Failure, match=f"unknown 1.0 was built for {said}"):
        binaries.extensions(context)


def test_one_fitting_variant_is_enough_and_a_file_that_is_no_library_is_passed_over(install):
    variants = {"addon_torch24.so": library(uses=(OLD_ABI,)), "addon_torch29.so": library(uses=(NEW_ABI,))}
    context = install("addon", {**variants, "libscript.so": b"INPUT(libother.so)"})
    assert binaries.extensions(context) == {"packages": ["addon"]}


@pytest.mark.parametrize(
    ("built", "said"),
    [
        ({"sms": (80, 90), "uses": (NEW_ABI,)}, "does not load.*undefined symbol"),
        ({"sms": (80,), "ptx": (100,)}, "no machine code for compute capability 9.0"),
        ({}, "built without its CUDA kernels"),
    ],
)
def test_a_packages_own_library_must_load_and_serve_every_target(install, built, said):
    context = install("good", {"good.so": library(sms=(86,), ptx=(80,))})
    assert binaries.load(context, "good", "good*") == {"code": {"good.so": ["compute_80", "sm_86"]}}
    install("bad", {"bad.so": library(**built)})
    with pytest.raises(Failure, match=said):
        binaries.load(context, "bad", "bad*")
