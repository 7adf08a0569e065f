"""pyproject.toml with uv's and Poetry's tables, setup.py, freezes, exports and overrides."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from envbuilder.matrix import Hardware, Request, load_matrix
from envbuilder.project import poetry
from envbuilder.project.reading import read_project
from envbuilder.support.errors import BadInput

STANDARD = """\
[build-system]
requires = ["hatchling"]
[project]
name = "My_Demo"
requires-python = ">=3.10,<3.12"
dependencies = ["torch==2.8.0", "peft", "kernels", "sibling[fast]", "pywin32; sys_platform == 'win32'"]
[project.optional-dependencies]
train = ["deepspeed==0.17.5", "my-demo[Log_Runs]"]
log-runs = ["wandb"]
serve = ["vllm"]
[dependency-groups]
lint = ["ruff"]
dev = ["pytest", { include-group = "lint" }]
[tool.uv]
constraint-dependencies = ["numpy<2"]
override-dependencies = ["protobuf>=5"]
exclude-newer = 2025-09-01T00:00:00Z
[tool.uv.sources]
torch = [{ index = "cpu", marker = "sys_platform != 'linux'" }, { index = "gpu", marker = "sys_platform == 'linux'" }]
kernels = { git = "https://example.com/k.git", tag = "v1", subdirectory = "py" }
sibling = { workspace = true }
[tool.uv.workspace]
members = ["libs/*"]
[[tool.uv.index]]
name = "cpu"
url = "https://example.com/pytorch/whl/cpu"
explicit = true
[[tool.uv.index]]
name = "gpu"
url = "https://example.com/pytorch/whl/cu126"
explicit = true
"""
POETRY = """\
[tool.poetry]
name = "demo"
[tool.poetry.dependencies]
python = "~3.11"
torch = { version = "~2.4.0", source = "pytorch" }
transformers = { version = "^4.44", extras = ["torch"] }
peft = "0.12.0"
einops = "*"
wandb = { version = ">= 0.17, < 0.20", optional = true }
numpy = [{ version = "^1.26", python = "<3.12" }, { version = "^2", python = ">=3.12" }]
kernels = { git = "git@example.com:org/k.git", rev = "abc" }
[tool.poetry.extras]
log = ["wandb"]
[tool.poetry.group.test.dependencies]
pytest = "^8"
[[tool.poetry.source]]
name = "pytorch"
url = "https://example.com/pytorch/whl/cu124"
priority = "explicit"
"""
# A backend in the project's own tree, so that the test needs no index.
BACKEND = """\
import pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    with open("../runs", "a") as runs:
        runs.write("x")
    needs = "".join(f"Requires-Dist: {line}\\n" for line in open("needs.txt").read().splitlines())
    pathlib.Path(folder, "d.dist-info").mkdir()
    pathlib.Path(folder, "d.dist-info/METADATA").write_text(f"Name: demo\\nProvides-Extra: log\\n{needs}")
    return "d.dist-info"
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def request_of(*packages, **options):
    return read_project(packages, **options).apply(Request(), load_matrix().catalog)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_the_standard_tables_and_uvs(matrix, saved):
    sibling = (
        '[project]\nname = "sibling"\ndependencies = ["einops"]\noptional-dependencies.fast = ["orjson"]\n'
    )
    write({"pyproject.toml": saved(STANDARD), "libs/s/pyproject.toml": sibling})
    request = request_of(folder=Path(), extras=["TRAIN"], groups=["dev"])
    assert matrix.select(request, Hardware()).id == "torch2.8.0-cu126-cuda12.6-py3.11-ds0.17.5"
    extras, kernels = request.extras, "kernels @ git+https://example.com/k.git@v1#subdirectory=py"
    assert extras.wheels == ("peft", kernels, "wandb", "pytest", "ruff", "einops", "orjson")
    assert (extras.constraints, extras.forced, extras.as_of) == (("numpy<2",), ("protobuf>=5",), "2025-09-01")
    assert [(e.name, Path(e.path)) for e in extras.editables] == [
        ("my-demo", Path.cwd()),
        ("sibling", Path.cwd() / "libs/s"),
    ]
    assert str(request.origins_of("wandb")[0]) == "wandb (pyproject.toml, extra log-runs)"


def test_poetrys_tables(matrix):
    write({"pyproject.toml": POETRY})
    request = request_of(folder=Path(), extras=["log"], groups=["test"])
    assert matrix.select(request, Hardware()).id == "torch2.4.1-cu124-cuda12.4-py3.11"
    assert request.extras.wheels == (
        "transformers[torch]<5,>=4.44",
        "peft==0.12.0",
        "einops",
        'numpy<2,>=1.26; python_version < "3.12"',
        'numpy<3,>=2; python_version >= "3.12"',
        "kernels @ git+ssh://git@example.com/org/k.git@abc",
        "wandb<0.20,>=0.17",
        "pytest<9,>=8",
    )


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.tuples(*[st.integers(0, 3)] * 3)] * 2)
def test_a_caret_keeps_the_first_part_that_is_not_zero(floor, other):
    def text(parts):
        return ".".join(map(str, parts))

    (line,) = poetry.as_standard({"dependencies": {"x": f"^{text(floor)}"}}, Path("p.toml"))["dependencies"]
    kept = next((n for n, part in enumerate(floor) if part), 2) + 1
    assert (text(other) in Requirement(line).specifier) == (other >= floor and other[:kept] == floor[:kept])


def test_a_backend_is_asked_again_only_when_a_file_that_it_read_changes(monkeypatch):
    monkeypatch.setenv("ENVBUILDER_CACHE_DIR", str(Path("cache").absolute()))
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    needs = 'peft\nwandb; python_version >= "3.9" and extra == "log"\nrich; extra == "log"'
    write({"p/pyproject.toml": f'{system}[project]\nname = "demo"\ndynamic = ["dependencies"]'})
    write({"p/backend.py": BACKEND, "p/needs.txt": needs})
    assert request_of(folder=Path("p")).extras.wheels == ("peft",)
    assert request_of(folder=Path("p"), extras=["log"]).extras.wheels == (
        "peft",
        'wandb; python_version >= "3.9"',
        "rich",
    )
    assert Path("runs").read_text() == "x"
    write({"p/needs.txt": "trl"})
    assert request_of(folder=Path("p")).extras.wheels == ("trl",)
    write({"p/backend.py": "raise SystemExit('needs a GPU')"})
    with pytest.raises(BadInput, match=r"cannot read p/pyproject\.toml: needs a GPU"):
        request_of(folder=Path("p"))


SETUP_PY = "from setuptools import setup\nsetup(name='demo', extras_require={'log': ['wandb']}, %s)"
SETUP_CFG = (
    "[metadata]\nname = demo\n[options]\ninstall_requires = peft>=0.10\n[options.extras_require]\nlog = wandb"
)
EXTENSION = "install_requires=['peft>=0.10'], ext_modules=[CUDAExtension('k', ['k.cu'])]"


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": SETUP_PY % "install_requires=open('r.txt').read().split()"},
        {"setup.py": "from torch.utils.cpp_extension import CUDAExtension\n" + SETUP_PY % EXTENSION},
        {"setup.cfg": SETUP_CFG},
    ],
    ids=["setup.py", "imports torch", "setup.cfg"],
)
def test_setuptools_reads_its_own_files_and_leaves_nothing_behind(files):
    write({**files, "r.txt": "peft>=0.10", "src/demo/__init__.py": ""})
    before = sorted(Path().rglob("*"))
    extras = request_of(folder=Path(), extras=["log"]).extras
    assert (extras.wheels, extras.editables[0].name) == (("peft>=0.10", "wandb"), "demo")
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_freeze_of_a_conda_environment(matrix, encoding):
    lines = [
        "Brotli @ file:///croot/brotli-split_1714483155106/work",
        "mkl-service==2.4.0",
        "mkl-fft @ file:///C:/b/abs_19i1y8ykas/croot/mkl_fft_1695058226480/work",
        "nvidia-cublas-cu12==12.1.3.1",
        "pywin32==306",
        "# Editable install with no version control (mine==0.1)",
        "-e c:\\users\\me\\mine",
        "torch==2.4.1+cu121",
        "peft==0.12.0",
    ]
    write({"freeze.txt": "\r\n".join(lines).encode(encoding)})
    request = request_of(files=[Path("freeze.txt")])
    assert request.extras.wheels == ("Brotli", "peft==0.12.0")
    assert matrix.select(request, Hardware()).id == "torch2.4.1-cu121-cuda12.1-py3.11"


def test_an_export_loses_its_system_libraries_and_what_pip_replaced():
    conda = (
        "_libgcc_mutex=0.1=main, openssl=3.0.13=h7, python=3.11.9=h9, ipython=8.22.2=pyh0, six=1.16.0=py_0"
    )
    write(
        {
            "e.yml": f"dependencies: [{conda}, numpy=1.26.4=py311, pip=24.1=py311, pip: [six==1.17.0, numpy==2.0.2]]"
        }
    )
    extras = request_of(files=[Path("e.yml")]).extras
    assert (extras.wheels, extras.conda, extras.exported) == (
        ("six==1.17.0", "numpy==2.0.2"),
        ("pip<=24.1",),
        ("ipython=8.22.2",),
    )


@pytest.mark.parametrize(
    ("spec", "conda"),
    [
        ("ffmpeg=4.3=0", "ffmpeg=4.3"),
        ("ffmpeg 4.3 0", "ffmpeg 4.3"),
        ("ffmpeg>=4,<5", "ffmpeg>=4,<5"),
        ("pip=25.1", "pip=25.1"),
    ],
)
def test_condas_own_spellings(spec, conda):
    write({"e.yml": f"dependencies:\n  - {spec}"})
    assert request_of(files=[Path("e.yml")]).extras.conda == (conda,)


def test_an_override_replaces_all_that_the_project_says_of_a_package():
    lines = (
        "-i https://example.com/pytorch/whl/cu117\ntorch==2.0.1\ntrl[vllm]==0.18\ntrl<0.19\npeft==0.4\napex\n"
    )
    write({"requirements.txt": lines})
    overrides = ["torch==2.4.1", "TRL==0.20", "peft", "numpy<2", "rich"]
    request = request_of(folder=Path(), overrides=overrides, without=["Apex"])
    assert (request.torch, request.cuda) == ("==2.4.1", None)
    assert request.extras.wheels == ("TRL[vllm]==0.20", "TRL==0.20", "peft")
    assert request.extras.constraints == ("numpy<2",)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("[tool.ruff]", {}, "no file that says what it needs"),
        ("[project", {}, "not valid TOML"),
        ('[project]\ndependencies = "torch"', {}, r"project\.dependencies"),
        ('[project]\ndependencies = ["torch=2"]', {}, "not a requirement"),
        ('[project]\nrequires-python = "three"', {}, "not a version of Python"),
        ("[project]", {"extras": ["nope"]}, "no extra 'nope'"),
        ('[dependency-groups]\na = [{ include-group = "b" }]', {"groups": ["a"]}, "no group 'b'"),
        ("[tool.poetry.dependencies]\ntorch = 2", {}, "not as Poetry writes it"),
        ('[project]\ndependencies = ["x @ https://me:secret@example.com/x.whl"]', {}, "password"),
        ("[project]", {"as_of": "last May"}, "not a date"),
        ("[project]", {"overrides": ["torch=2"]}, "not a requirement"),
    ],
)
def test_what_cannot_be_read_says_why(text, options, said):
    write({"pyproject.toml": text})
    with pytest.raises(BadInput, match=said):
        request_of(folder=Path(), **options)


def verdict_on(*lines):
    write({"r.txt": "\n".join(lines)})
    project = read_project(files=[Path("r.txt")])
    matrix = load_matrix()
    return matrix.check(project.apply(Request(arguments=("-r", "r.txt")), matrix.catalog), Hardware())


def test_check_says_what_it_could_not_judge():
    assert verdict_on("torch==2.4.1", "transformers", "torchvision", "Some_Thing==1").unjudged == (
        "some-thing",
    )


@pytest.mark.parametrize("version", ["4.52.4", "5.27.1"])
def test_check_knows_the_limits_that_metadata_leaves_out(version):
    verdict = verdict_on("torch==2.4.1", f"transformers=={version}")
    assert not verdict.ok
    assert verdict.origins == ("torch==2.4.1 (r.txt:1)", f"transformers=={version} (r.txt:2)")
    assert verdict_on(f"transformers=={version}").ok


def test_cuda_11_is_not_called_incompatible():
    verdict = verdict_on("torch==2.0.1", "deepspeed==0.12.2")
    assert "compatible, but envbuilder has no CUDA 11.7 toolchain" in verdict.headline()
    assert verdict.command == "envbuilder make -r r.txt --override torch==2.1.2"


def test_an_old_release_is_too_old_and_a_post_release_is_known():
    assert verdict_on("torch==2.2.2", "bitsandbytes==0.41.2.post2").stack.bitsandbytes == "0.41.2.post2"
    verdict = verdict_on("torch==1.13.1", "bitsandbytes==0.39.0")
    assert "torch==1.13.1 (r.txt:1) is too old" in verdict.problems[0].message
    assert verdict.overrides == ("bitsandbytes", "torch==2.1.2")


def test_pins_around_torch_pick_the_stack_of_their_time():
    assert verdict_on("deepspeed==0.14.4").stack.torch == "2.3.1"
    assert verdict_on("torch==2.4.1", "pydantic<2").stack.deepspeed == "0.14.5"
