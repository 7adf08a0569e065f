from pathlib import Path

import pytest

from envbuilder.matrix import Extras, Hardware
from envbuilder.support.errors import BadInput, EnvbuilderError, Refused
from envbuilder.workflow.options import StackFlags

REQUIREMENTS = """\
# Training
--extra-index-url https://example.com/pytorch/whl/cu124
--extra-index-url=https://example.com/kernels/whl/cu124/

Torch == 2.4.1+cu124  # the build
torchvision==0.19.1+cu124 \\
    --hash=sha256:0000
torch==2.2.2 ; sys_platform == "darwin"
deepspeed>=0.16,<0.17 ; python_version >= "3.9" and python_version < "4.0"
-r more/base.txt
-e .
-e git+https://example.com/org/repo.git@v1#egg=peft&subdirectory=src
git+ssh://git@example.com/org/trl.git@main
setuptools<75
"""
ENVIRONMENT = """\
name: train
channels: [pytorch, nvidia, conda-forge, bioconda]
dependencies:
  - python=3.10
  - pytorch::pytorch=2.4.1=py3.10_cuda12.4_cudnn9.1.0_0
  - pytorch-cuda=12.4
  - torchvision
  - torchtriton=3.0.0=py310
  - libcublas=12.4.2.65
  - cuda-cudart
  - transformers >=4.44, <5
  - numpy=1.26
  - ffmpeg=6.1=h123_0
  - git-lfs
  - pip
  - pip:
      - -r base.txt
"""


def read(text, name="requirements.txt", **flags):
    Path(name).write_bytes(text.encode())
    return StackFlags(files=[Path(name)], **flags).request()


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_requirements_file_as_people_write_it(matrix, capsys, saved):
    Path("more").mkdir()
    Path("more/base.txt").write_text("transformers[torch]>=4.44\n-c limits.txt\n")
    Path("more/limits.txt").write_text("numpy<2\nbitsandbytes<0.46\n")
    request = read(saved(REQUIREMENTS))
    assert matrix.select(request, Hardware()).id == "torch2.4.1-cu124-cuda12.4-py3.11-ds0.16.9-bnb0.45.5"
    assert request.extras == Extras(
        wheels=(
            "torchvision==0.19.1",
            "transformers[torch]>=4.44",
            "peft @ git+https://example.com/org/repo.git@v1#subdirectory=src",
            "trl @ git+ssh://git@example.com/org/trl.git@main",
            "setuptools<75",
        ),
        constraints=("numpy<2",),
        indexes=("https://example.com/kernels/whl/cu124",),
    )
    assert "requirements.txt:11: . is left out" in capsys.readouterr().err


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_an_environment_file(matrix, capsys, saved):
    Path("base.txt").write_text("accelerate\n")
    request = read(saved(ENVIRONMENT), "environment.yml")
    assert matrix.select(request, Hardware()).id == "torch2.4.1-cu124-cuda12.4-py3.10"
    assert request.extras.conda == ("ffmpeg=6.1", "git-lfs")
    assert request.extras.wheels == ("accelerate", "torchvision", "transformers<5,>=4.44", "numpy==1.26.*")
    notes = capsys.readouterr().err
    assert "bioconda" in notes
    assert "libcublas, cuda-cudart" in notes


def test_an_index_of_pytorchs_names_the_cuda_unless_a_flag_does():
    text = "-i https://example.com/pytorch/whl/cu121\ntorch>=2.3\n"
    assert (read(text).cuda, read(text).extras) == ("12.1", Extras())
    assert read(text, cuda="12.4").cuda == "12.4"


def test_a_range_narrows_a_flag(matrix):
    assert matrix.select(read("torch<2.4.1", torch="2.4"), Hardware()).torch == "2.4.0"


def test_a_clash_names_both_sides():
    with pytest.raises(Refused, match=r"2\.4 \(--torch\) and ==2\.6\.0 \(requirements\.txt:2\)"):
        read("\ntorch==2.6.0", torch="2.4")


def test_a_pin_for_some_pythons_narrows_the_python(matrix):
    text = 'torch==2.4.1; python_version < "3.12"\ntorch==2.6.0; python_version >= "3.12"'
    assert read(text, python="3.12").torch == "==2.6.0"
    stack = matrix.select(read(text), Hardware())
    assert (stack.torch, stack.python) == ("2.4.1", "3.11")


def test_a_local_archive_is_named_by_its_file():
    Path("my_ext-1.0.tar.gz").touch()
    assert read("./my_ext-1.0.tar.gz").extras.wheels == (f"my_ext @ {Path.cwd().as_uri()}/my_ext-1.0.tar.gz",)


@pytest.mark.parametrize(
    "line",
    [
        "--extra-index-url https://me:hunter2@example.com/simple",
        "--extra-index-url https://me:hun/ter2@example.com",
        "x @ git+https://hunter2@example.com/x.git",
        "git+https://${TOKEN}@example.com/x.git",
        "x @ https://example.com/x.whl?token=hunter2",
    ],
)
def test_credentials_are_refused_and_not_repeated(line):
    with pytest.raises(BadInput) as error:
        read(line)
    assert ".netrc" in error.value.hint
    assert "ter2" not in error.value.message


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.txt", "-r r.txt", "includes itself"),
        ("r.txt", "-r gone.txt", "Cannot read gone.txt"),
        ("r.txt", "ok\nnumpy=1.26=py311", "r.txt:2"),
        ("r.txt", "torch==2.4.1+cpu", "not a CUDA build"),
        ("r.txt", "deepspeed @ git+https://example.com/DeepSpeed.git", "brings its own"),
        ("r.txt", "x @ file:///no/such/work", "does not exist"),
        ("r.txt", "-f https://example.com/wheels", "cannot be locked"),
        ("r.txt", "--frobnicate", "not an option"),
        pytest.param("r.txt", "x" * (2 << 20), "over the limit", id="huge"),
        ("e.yml", "dependencies:\n\t- x", "line 2"),
        ("e.yml", "dependencies: [a]\ndependencies: [b]", "given twice"),
        ("e.yml", "dependencies: [cpuonly]", "cpuonly"),
        pytest.param("e.yml", "- " * 1000, "nested too deeply", id="deep"),
        ("e.yml", "torch==2.4", "not an environment.yml"),
        ("pyproject.toml", "[tool.ruff]", "describes no package"),
    ],
)
def test_what_cannot_be_read_says_why(name, text, said):
    with pytest.raises(EnvbuilderError, match=said):
        read(text, name)
