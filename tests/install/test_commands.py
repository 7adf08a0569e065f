"""The rewriting of compiler commands. tests/real has what the real compilers make of it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.inside.build import commands
from envbuilder.inside.build.compile import _with_distinct_stems


@settings(derandomize=True, max_examples=50)
@given(st.sets(st.sampled_from([70, 75, 80, 86, 89, 90, 100, 120]), min_size=1))
def test_one_ptx_keeps_machine_code_for_every_target(targets):
    stock = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in sorted(targets)]
    stock.append(f"-gencode=arch=compute_{max(targets)},code=compute_{max(targets)}")
    pairs = [
        word.removeprefix("-gencode=arch=compute_").split(",code=") for word in commands.with_one_ptx(stock)
    ]
    assert [code for _, code in pairs[:-1]] == [f"sm_{sm}" for sm in sorted(targets)]
    assert pairs[-1][1] == f"compute_{pairs[-1][0]}"
    # Code for 8.0 and later never comes from PTX that lacks bf16.
    assert all((int(arch) >= 80) == (int(code.partition("_")[2]) >= 80) for arch, code in pairs)
    assert len({arch for arch, _ in pairs if int(arch) >= 80}) <= 1


def test_the_builders_cpu_stays_out_unless_native():
    stock = ["g++", "-g", "-march=native", "-O3"]
    assert commands.for_cpu(stock, "x86-64-v3") == ["g++", "-march=x86-64-v3", "-O3"]
    assert commands.for_cpu(stock, "native") == ["g++", "-march=native", "-O3"]


def test_joined_files_keep_their_own_constants(tmp_path):
    for name, size in (("a", 1), ("b", 2)):
        (tmp_path / f"{name}.cpp").write_text(f"const int c_size = {size};\nconst int only_{name} = 0;\n")
    group = [["g++", "-c", str(tmp_path / f"{name}.cpp"), "-o", f"{name}.o"] for name in "ab"]
    command = commands.joined(group, tmp_path / "unit.cpp")
    assert commands.source_of(command) == str(tmp_path / "unit.cpp")
    defines = [
        line for line in (tmp_path / "unit.cpp").read_text().splitlines() if line.startswith("#define")
    ]
    assert defines == ["#define c_size c_size_0", "#define c_size c_size_1"]


def test_a_kernel_named_like_its_binding_gets_an_object_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.cu").write_text("the kernel")
    kernel, *others = _with_distinct_stems(["op.cu", "op.cpp", "other.cu"])
    assert others == ["op.cpp", "other.cu"]
    assert (kernel, (tmp_path / kernel).read_text()) == ("op_kernels.cu", "the kernel")
