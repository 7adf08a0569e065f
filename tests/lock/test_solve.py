"""What the solvers choose: dates, pins, PyTorch's index and extras."""

import subprocess

from envbuilder.lock.file import read_lock
from envbuilder.lock.pins import format_pins
from tests.support import packages
from tests.support.server import Server
from tests.support.tiny import ROW, ROW_FROM_INDEX, SITE

EITHER_SOURCE = {"ENVBUILDER_TORCH_SOURCE": None}


def lock(tiny, *flags, env=None):
    tiny.run("lock", "--torch", "2.4", "--cuda", "12.4", "--out", "out", "--update", *flags, env=env)
    return read_lock(tiny.root / "out/conda-lock.yml")


def versions(locked):
    return {package.name: package.version for package in locked.python}


def test_the_lock_is_as_of_the_matrix_date_with_build_needs_and_no_overlap(tiny_lock):
    found = versions(read_lock(tiny_lock))
    assert (found["fsspec"], found["numpy"], found["builder"]) == ("2.0", "1.26.4", "1.0")
    assert "packaging" not in found  # conda's


def test_pins_give_the_checked_files_or_nothing(tiny, tiny_lock):
    pinned = read_lock(tiny_lock)
    (tiny.matrices / "pins").mkdir()
    (tiny.matrices / f"pins/{ROW}.txt").write_text(format_pins(pinned))
    tiny.server.add(packages.wheel("hjson", "9.0"))
    tiny.server.add_conda(packages.conda("packaging", "25.0", {"share/x": ""}, ["python"]))
    tiny.server.upload_dates = False
    assert lock(tiny).digest == pinned.digest
    unpinned = lock(tiny, "--no-pins")
    assert (versions(unpinned)["hjson"], versions(unpinned)["fsspec"]) == ("9.0", "3.0")
    tiny.server.add(packages.wheel("hjson", "3.1", files={"hjson.py": "swapped"}))
    assert "was checked with" in tiny.run("lock", "--torch", "2.4", code=1).stderr
    tiny.server.add(packages.wheel("hjson", "3.1"))
    del tiny.server.records["cuda-version-12.4-0.tar.bz2"], tiny.server.files["cuda-version-12.4-0.tar.bz2"]
    assert "cuda-version-12.4-0.tar.bz2" in tiny.run("lock", "--torch", "2.4", code=3).stderr


def test_pytorchs_index_gives_torch_and_its_companions_and_nothing_else(tiny):
    locked = lock(tiny, "--with", "torchvision", env=EITHER_SOURCE)
    assert locked.stack.id == ROW_FROM_INDEX
    from_index = {package.filename for package in locked.python if "/whl/" in package.url}
    assert from_index == {"torch-2.4.1+cu124-py3-none-any.whl", "torchvision-0.19.1+cu124-py3-none-any.whl"}
    tiny.run("make", "--out", "out")
    tiny.run("run", "out", "python", "-c", "import torch; assert torch.__version__ == '2.4.1+cu124'")


def test_an_unreachable_index_changes_the_row_and_a_failing_one_does_not(tiny):
    gone = Server()
    gone.close()
    assert lock(tiny, env={**EITHER_SOURCE, "ENVBUILDER_PYTORCH_INDEX": f"{gone.url}/whl"}).stack.id == ROW
    tiny.server.fail("/whl", 503)
    done = tiny.run("lock", "--torch", "2.4", "--cuda", "12.4", env=EITHER_SOURCE, code=3)
    assert ROW_FROM_INDEX in done.stderr
    assert "503" in done.stderr


def test_a_rerun_offline_keeps_its_row(tiny):
    command = ["lock", "--torch", "2.4", "--cuda", "12.4"]
    first = tiny.json(*command, env=EITHER_SOURCE)
    tiny.server.close()
    assert tiny.json(*command, env=EITHER_SOURCE) == first


def test_a_mirror_that_also_lists_local_builds_gives_pypis(tiny):
    tiny.server.add(packages.wheel("torch", "2.4.1+cu118"))
    assert versions(lock(tiny))["torch"] == "2.4.1"
    tiny.run("make", "--out", "out")


def test_update_follows_a_named_source_and_an_emptied_requirements_file(tiny):
    (tiny.root / "requirements.txt").write_text("peft\n")
    lock(tiny, "-r", "requirements.txt", "--with", "datasets")
    (tiny.root / "requirements.txt").write_text("# nothing\n")
    tiny.run("lock", "--out", "out", "--torch-source", "pytorch", "-r", "requirements.txt", "--update")
    locked = read_lock(tiny.root / "out/conda-lock.yml")
    assert (locked.stack.id, locked.extras.wheels) == (ROW_FROM_INDEX, ("datasets",))


def test_extras_are_free_of_the_date_and_move_only_what_they_must(tiny):
    tiny.server.add(packages.wheel("recent", "1.0", ["numpy>=2"]), uploaded="2026-06-01T00:00:00Z")
    (tiny.root / "environment.yml").write_text(
        "dependencies:\n  - ffmpeg\n  - pip:\n      - recent\n      - peft\n"
    )
    locked = lock(tiny, "-r", "environment.yml")
    assert (versions(locked)["recent"], versions(locked)["fsspec"], locked.stack.numpy) == (
        "1.0",
        "2.0",
        "2.0.0",
    )
    assert {package.name for package in locked.packages if package.group == "extras"} == {
        "ffmpeg",
        "peft",
        "recent",
    }


def test_a_clash_names_both_sides(tiny):
    message = tiny.run("lock", "--torch", "2.4", "--with", "vllm", code=1).stderr.partition("error:")[2]
    assert all(side in message for side in ("vllm (--with)", "--torch 2.4", "torch>=2.8")), message


def test_what_an_extra_needs_under_deepspeed_comes_with_it(tiny):
    for name in ("accelerate", "transformers"):
        tiny.server.add(packages.wheel(name, "1.0"))
    assert "transformers" in versions(lock(tiny, "--with", "accelerate"))


def test_a_conda_extra_cannot_bring_its_own_torch(tiny):
    tiny.server.add_conda(packages.conda("kornia-c", "1.0", {"share/k": ""}, ["pytorch"]))
    (tiny.root / "environment.yml").write_text("dependencies: [kornia-c]\n")
    assert "conda's pytorch" in tiny.run("lock", "--torch", "2.4", "-r", "environment.yml", code=1).stderr


def test_an_extra_index_serves_extras_and_cannot_swap_the_stack(tiny):
    other = Server()
    for built in (
        packages.wheel("private", "1.0"),
        packages.wheel("torch", "2.4.1+evil"),
        packages.wheel("hjson", "3.1", ["x"]),
    ):
        other.add(built)
    other.add(packages.wheel("x", "1.0"))
    (tiny.root / "requirements.txt").write_text(f"--extra-index-url {other.url}/simple\nprivate\npeft\n")
    locked = lock(tiny, "-r", "requirements.txt")
    assert {package.name for package in locked.python if package.url.startswith(other.url)} <= {
        "private",
        "x",
    }
    tiny.run("make", "--out", "out")
    assert (tiny.root / "out/env" / SITE / "private").is_dir()
    other.close()


def test_a_git_extra_is_locked_to_its_commit(tiny):
    repository = tiny.root / "repository"
    repository.mkdir()
    project = '[project]\nname = "tool"\nversion = "1.0"\ndependencies = ["peft"]\n'
    project += '[build-system]\nrequires = ["builder"]\n'
    (repository / "pyproject.toml").write_text(project)
    git = ["git", "-C", repository, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    locked = lock(tiny, "--with", f"tool @ git+{repository.as_uri()}@main")
    assert [(p.source, p.sha256) for p in locked.python if p.name == "tool"] == [("git", commit)]
    assert "peft" in versions(locked)


def test_an_sdist_whose_setup_needs_torch_is_locked_from_its_own_metadata(tiny):
    backend = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {"pyproject.toml": backend, "backend.py": "import torch"}
    tiny.server.add(packages.sdist("flash-attn", "2.0", files, ["torch", "peft"]))
    for extra in ("flash-attn", f"flash-attn @ {tiny.server.url}/files/flash_attn-2.0.tar.gz"):
        assert {"flash-attn", "peft"} <= versions(lock(tiny, "--with", extra)).keys()
