"""Installs that fail. The logs are model-written."""

# ruff: noqa: E501 (log lines are long)

import pytest

from envbuilder.diagnose import explain
from tests.diagnose.test_reasoning import raised

STOPPED = raised("RuntimeError: it stopped", "setuptools/dist.py run go()") + "[end of output]\n"
UNOFFERED = "ERROR: Could not find a version that satisfies the requirement {} (from versions: {})\n"


@pytest.mark.parametrize(
    ("line", "kind", "blame"),
    [
        (
            "setup.py:78: UserWarning: flash_attn was requested, but nvcc was not found.",
            "nvcc-missing",
            "environment",
        ),
        ("CMake Error: CMAKE_C_COMPILER not set, after EnableLanguage", "compiler-missing", "environment"),
        ("Compatibility with CMake < 3.5 has been removed from CMake.", "cmake-too-new", "environment"),
        ("error: <urlopen error [Errno 110] Connection timed out>", "network", "host"),
    ],
)
def test_what_a_build_lacks_goes_before_its_traceback(line, kind, blame):
    diagnosis = explain(f"{line}\n{STOPPED}Failed building wheel for flash-attn")
    assert (diagnosis.kind, diagnosis.blame) == (kind, blame)


@pytest.mark.parametrize(
    "words",
    [
        "Failed building wheel for egl-probe",
        "Failed to build `egl-probe==1.0.2`",
        "in /tmp/pip-install-3e1ejit0/egl-probe_a8916d20662246af9e7ac15429cc23af/setup.py",
        "Failed building wheel for egl-probe;$(reboot)",
    ],
)
def test_a_build_that_fails_for_no_known_reason_is_named_and_avoided(words):
    assert "`pip install --only-binary egl-probe egl-probe`" in explain(STOPPED + words).fix


@pytest.mark.parametrize(
    ("log", "cure"),
    [
        (UNOFFERED.format("torch==1.9.0+cu111", "1.11.0, 1.11.0+cu113"), "begins at 1.11.0"),
        (UNOFFERED.format("torch==2.1.0+cu118", "2.0.1, 2.1.0"), "whl/cu118"),
        (UNOFFERED.format("pyg-lib", "none"), "data.pyg.org"),
        (
            "No solution found when resolving: Because there is no version of a==0.2.9rc2 and",
            "--prerelease=allow",
        ),
        (
            "No solution found when resolving: Because a==2.5 has no wheels with a matching Python ABI tag",
            "uv venv --python",
        ),
        (
            "The conflict is caused by:\n diffusers 0.26.0 depends on huggingface-hub>=0.20.2\n tokenizers 0.14.1 depends on huggingface_hub<0.18\n",
            "raise transformers",
        ),
        (
            "ERROR: Directory 'submodules/knn' is not installable. Neither 'setup.py' nor 'pyproject.toml' found.",
            "git submodule",
        ),
        (
            "OSError: libavutil.so.56: cannot open shared object file [end of libtorchcodec loading traceback]",
            "ffmpeg",
        ),
    ],
)
def test_a_refusal_gets_its_own_way_out(log, cure):
    assert cure in explain(log).fix


def test_a_package_is_missing_because_its_install_failed():
    full = "ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device\n"
    assert explain(full + raised("ModuleNotFoundError: No module named 'torch'")).kind == "disk-full"


def test_a_download_that_was_retried_is_not_why_a_build_failed():
    retried = "WARNING: Retrying after connection broken by 'Read timed out'\n"
    assert explain(f"{retried}{STOPPED}Failed building wheel for old").kind == "source-build-failed"
