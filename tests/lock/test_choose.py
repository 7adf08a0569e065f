"""The stack and the extras, chosen together by the real solvers from stand-in packages."""

import shlex

import pytest

from envbuilder.lock.file import read_lock
from tests.support import packages
from tests.support.packages import wheel
from tests.support.server import Server
from tests.support.tiny import PYTHON, STACKS, python_package

OTHER = "3.12" if PYTHON != "3.12" else "3.11"


def lock(tiny, *lines, flags=()):
    (tiny.root / "requirements.txt").write_text("\n".join(lines))
    said = tiny.run("lock", "-r", "requirements.txt", "--out", "out", *flags).stderr
    locked = read_lock(tiny.root / "out/conda-lock.yml")
    return locked, {package.name: package.version for package in locked.python}, said


def binary(name, version, python=PYTHON, glibc="2_17"):
    interpreter = "cp" + python.replace(".", "")
    return wheel(name, version, tag=f"{interpreter}-{interpreter}-manylinux_{glibc}_x86_64")


def source(name, version):
    return packages.sdist(
        name, version, {"fast.c": "", "pyproject.toml": '[build-system]\nrequires = ["builder"]\n'}
    )


def test_the_newest_release_of_an_extra_picks_torch_and_torch_picks_its_companions(tiny):
    tiny.server.add(wheel("engine", "0.1", ["torch"]))
    tiny.server.add(wheel("engine", "0.2", ["torch==2.4.1"]))
    locked, versions, _ = lock(tiny, "engine", "torchvision")
    assert (locked.stack.torch, versions["engine"], versions["torchvision"]) == ("2.4.1", "0.2", "0.19.1")


def test_a_python_that_has_the_wheel_is_taken(tiny):
    row = STACKS.splitlines()[7].replace(f'python = "{PYTHON}"', f'python = "{OTHER}"')
    (tiny.matrices / "stacks.toml").write_text(STACKS.replace("\n]\n", f"\n{row}\n]\n"))
    tiny.server.add_conda(python_package(f"{OTHER}.1"))
    tiny.server.add(binary("fast", "1.0", OTHER))
    tiny.server.add(source("fast", "1.0"))
    locked, _, said = lock(tiny, "fast==1.0")
    assert locked.stack.python == OTHER
    assert [package.name for package in locked.python if not package.is_wheel] == ["deepspeed"]
    assert "has wheels of fast" in said


def test_wheels_win_over_source_by_glibc_or_by_release(tiny):
    for built in (
        binary("big", "1.0", glibc="2_31"),
        source("big", "1.0"),
        binary("bare", "1.0", glibc="2_34"),
    ):
        tiny.server.add(built)
    for built in (
        binary("fast", "1.0"),
        binary("fast", "2.0", "3.10" if PYTHON != "3.10" else "3.12"),
        source("fast", "2.0"),
    ):
        tiny.server.add(built)
    locked, versions, said = lock(tiny, "big", "bare", "fast", "torch==2.8.0")
    assert [package.name for package in locked.python if not package.is_wheel] == ["deepspeed"]
    assert (locked.glibc, versions["fast"]) == ("2.34", "1.0")
    assert "needs glibc 2.34" in said


def test_what_nobody_named_does_not_raise_glibc_and_a_build_takes_the_projects_versions(tiny):
    for built in (binary("deep", "1.0"), binary("deep", "2.0", glibc="2_34"), source("deep", "2.0")):
        tiny.server.add(built)
    system = '[build-system]\nrequires = ["numpy>=2"]\nbuild-backend = "missing"\n'
    tiny.server.add(packages.sdist("old", "1.0", {"pyproject.toml": system}, ["deep"]))
    locked, versions, _ = lock(tiny, "old", "numpy<2", "torch==2.8.0")
    assert (locked.glibc, versions["deep"], versions["numpy"]) == ("", "1.0", "1.26.4")


def test_a_build_of_torch_from_an_index_that_is_out_of_reach_has_an_override(tiny):
    gone = Server()
    gone.close()
    env = {"ENVBUILDER_TORCH_SOURCE": None, "ENVBUILDER_PYTORCH_INDEX": f"{gone.url}/whl"}
    said = tiny.run("lock", "--with", "torch==2.4.1+cu124", env=env, code=3).stderr
    assert "--override torch==2.4.1\n" in said


def test_packaging_follows_the_project_and_is_in_one_layer_only(tiny):
    tiny.server.add(wheel("picky", "1.0", ["packaging>=25"]))
    locked, versions, _ = lock(tiny, "picky")
    assert versions["packaging"] == "25.0"
    assert "packaging" not in {package.name for package in locked.conda}


@pytest.fixture
def history(tiny):
    """An old and a new release of each, and a tool whose only release needs a recent helper."""
    for name in ("transformers", "peft", "accelerate", "other", "helper"):
        tiny.server.add(wheel(name, "0.3"), uploaded="2023-03-01T00:00:00Z")
        tiny.server.add(wheel(name, "4.0"), uploaded="2024-11-01T00:00:00Z")
    tiny.server.projects["peft"].pop("peft-1.0-py3-none-any.whl")
    tiny.server.add(wheel("tool", "1.0", ["helper>=4"]), uploaded="2024-11-02T00:00:00Z")
    return tiny


def test_an_old_library_pin_dates_its_companions_and_not_the_stack(history):
    locked, versions, said = lock(history, "transformers==0.3", "peft", "tool")
    assert (versions["peft"], versions["accelerate"], versions["helper"], versions["hjson"]) == (
        "0.3",
        "0.3",
        "4.0",
        "3.1",
    )
    assert locked.as_of == "2023-03-31"
    assert "transformers==0.3 dates the project" in said


def test_an_unrelated_old_pin_dates_nothing(history):
    locked, versions, _ = lock(history, "other==0.3", "peft")
    assert (locked.as_of, versions["peft"]) == ("", "4.0")


def test_as_of_dates_what_is_unpinned_and_leaves_room_for_newer_pins(history):
    _, versions, _ = lock(history, "peft", "other", "tool==1.0", flags=["--as-of", "2023-06-01"])
    assert (versions["peft"], versions["other"], versions["helper"]) == ("0.3", "0.3", "4.0")


def test_a_limit_holds_whichever_side_is_free_to_move(tiny):
    for version in ("25.0", "26.0"):
        tiny.server.add(wheel("pyarrow", version))
    assert lock(tiny, "pyarrow", "torch==2.8.0")[1]["pyarrow"] == "25.0"
    assert lock(tiny, "pyarrow==26.0", "torch==2.8.0", flags=["--update"])[1]["numpy"] == "2.0.0"


def test_a_refusal_names_both_origins_and_its_command_locks(tiny):
    tiny.server.add(wheel("datasets", "2.0", ["fsspec<2"]))
    (tiny.root / "requirements.txt").write_text("datasets==2.0\nhjson==3.1\nfsspec==2.0\nno-such-thing\n")
    said = tiny.run("lock", "-r", "requirements.txt", "--without", "no-such-thing", code=1).stderr.partition(
        "error:"
    )[2]
    assert "datasets==2.0 (requirements.txt:1)" in said
    assert "fsspec==2.0 (requirements.txt:3)" in said
    assert "hjson" not in said
    command = shlex.split(next(line for line in said.splitlines() if "envbuilder lock" in line))
    assert command[-2:] == ["--override", "fsspec==1.0"]
    tiny.run(*command[1:])


def test_an_export_keeps_what_conda_forge_has_and_a_plain_file_keeps_all(tiny):
    names = "ffmpeg=4.3=0, only-on-defaults=1.0=h0"
    (tiny.root / "export.yml").write_text(f"dependencies: [_libgcc_mutex=0.1=main, libpng=1.6=h0, {names}]")
    done = tiny.run("lock", "-r", "export.yml", "--out", "out")
    extras = [
        package for package in read_lock(tiny.root / "out/conda-lock.yml").conda if package.group == "extras"
    ]
    assert [(package.name, package.version) for package in extras] == [("ffmpeg", "7.0")]
    assert "does not have them: only-on-defaults" in done.stderr
    (tiny.root / "plain.yml").write_text("dependencies: [ffmpeg, bioconda::hmmer]")
    assert "--without hmmer" in tiny.run("lock", "-r", "plain.yml", code=1).stderr
