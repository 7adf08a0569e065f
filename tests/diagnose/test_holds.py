"""A line does not drag in today's release of what its pins require. The logs are model-written."""

import os
import subprocess
import sys

import pytest
from packaging.version import Version

from envbuilder.diagnose import explain, history, holds
from tests.diagnose.test_pip_line import ON_WINDOWS, given
from tests.diagnose.test_reasoning import raised
from tests.diagnose.test_side_effects import NO_MODULE, NO_NAME
from tests.support.packages import wheel
from tests.support.server import Server

NO_FLUX = NO_NAME.format("FluxPipeline", "diffusers")
# The releases' own limits on each other.
INDEX = {
    "huggingface_hub": {"0.20.3": [], "0.25.2": [], "0.36.0": [], "1.2.0": []},
    "transformers": {"4.37.2": ["huggingface-hub>=0.19.3,<1.0"], "5.0.0": ["huggingface-hub>=1.2"]},
    "diffusers": {"0.26.3": ["huggingface-hub>=0.20.2"], "0.30.3": ["huggingface-hub>=0.23.2"]},
    "sentence_transformers": {"3.0.1": ["transformers>=4.34.0"], "5.2.0": ["transformers>=4.41.0"]},
    "torch": {"2.2.0": [], "2.9.0": []},
    "torchvision": {"0.17.0": ["torch==2.2.0"], "0.24.0": ["torch==2.9.0"]},
    "timm": {"1.0.22": ["torch", "torchvision"]},
}


@pytest.mark.slow
def test_real_pip_leaves_the_environment_consistent(tmp_path):
    server = Server()
    for name, releases in INDEX.items():
        for version, requires in releases.items():
            server.add(wheel(name, version, requires))
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    settings = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PIP_INDEX_URL": f"{server.url}/simple"}

    def run(line):
        return subprocess.run(line, shell=True, env=settings, capture_output=True, text=True, check=True)

    try:
        run("pip install torch==2.2.0 transformers==4.37.2 diffusers==0.26.3 huggingface-hub==0.20.3")
        for error in (NO_MODULE.format("timm"), NO_MODULE.format("sentence_transformers"), NO_FLUX):
            run(explain(raised(error)).pip)
        run("pip check")
        assert set(run("pip freeze").stdout.replace("_", "-").split()) == {
            "diffusers==0.30.3",
            "huggingface-hub==0.25.2",
            "sentence-transformers==3.0.1",
            "timm==1.0.22",
            "torch==2.2.0",
            "torchvision==0.17.0",
            "transformers==4.37.2",
        }
    finally:
        server.close()


@pytest.mark.parametrize("package", ["huggingface-hub", "transformers", "accelerate", "pyarrow"])
def test_a_limit_is_printed_for_every_release_below_its_bound_and_no_other(package):
    releases = history.versions(package)
    listed = "".join(f"{package.replace('-', '_')}=={one}\n" for one in releases)
    for bound in {Version("{}.{}".format(*Version(one).release)) for one in releases[1:]}:
        step = ["sed", "-nE", f"=; {holds.Hold(package, bound, '<').sed_step}"]
        printed = subprocess.run(
            step, input=listed, capture_output=True, text=True, check=True
        ).stdout.split()
        held = [releases[int(printed[n - 1]) - 1] for n, word in enumerate(printed) if word == "<"]
        assert held == [one for one in releases if Version(one) < bound]


def test_a_missing_package_may_lower_all_but_torch():
    listed = "huggingface_hub==0.20.3\nnumpy==1.26.4+mkl\ntorch==2.4.1+cu121\ntorchmetrics==1.4.0"
    held = given(raised(NO_MODULE.format("datasets")), listed)[4:]
    assert held == ["huggingface_hub<=0.20.3", "numpy<=1.26.4", "pyarrow<26", "torch==2.4.1+cu121"]


def test_a_raised_datasets_takes_a_pyarrow_of_its_time():
    assert "pyarrow<16" in given(raised(NO_NAME.format("LargeList", "datasets")), "pyarrow==13.0.0")


def test_a_raised_diffusers_takes_along_a_peft_that_it_would_refuse():
    log = raised(NO_NAME.format("LTXLatentUpsamplePipeline", "diffusers"))
    assert given(log, "peft==0.11.1")[2].startswith("peft>=0.15.0,<=0.15")
    assert not given(log, "peft==0.17.0")[2:]


def test_a_newer_hub_is_not_lowered():
    assert given(raised(NO_FLUX), "huggingface_hub==0.30.2") == ["install", "diffusers>=0.30.0,<0.31.0"]


def test_a_listed_release_needs_no_question_to_pip():
    line = explain(f"{raised(NO_FLUX)}\nhuggingface_hub version: 0.20.3\npeft version: 0.8.2").pip
    assert line == "pip install 'diffusers>=0.30.0,<0.31.0' 'huggingface-hub<0.26'"


def test_vllm_does_not_take_transformers_to_another_major_release():
    listed = "torch==2.4.1\ntransformers==4.40.0"
    assert "transformers==4.*" in given(raised(NO_MODULE.format("vllm")), listed)
    assert "transformers<5" in given(raised(NO_NAME.format("PoolingOutput", "vllm")), listed)


@pytest.mark.parametrize(
    ("error", "words"), [(NO_FLUX, "huggingface-hub<0.26"), (NO_MODULE.format("cv2"), "numpy")]
)
def test_windows_gets_a_sentence(error, words):
    diagnosis = explain(ON_WINDOWS + error)
    assert words in diagnosis.fix
    assert "pip list" not in diagnosis.fix


def test_a_new_major_hub_takes_transformers_along():
    words = given(raised(NO_NAME.format("ASYNC_CLIENT_FACTORY_T", "huggingface_hub")), "transformers==4.47.0")
    assert words == ["install", "huggingface-hub>=1.0.0,<2.0.0", "transformers"]
