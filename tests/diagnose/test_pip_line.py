"""What pip is given once a shell has read the line. The logs are model-written."""

import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envbuilder.diagnose import audio, explain
from tests.diagnose.test_reasoning import raised

LISTED = "flash_attn==2.5.8\ntorch==2.4.1+cu121\ntorchmetrics==1.4.0\ntorchvision==0.19.1\ntrl==0.9.6"
NO_XFORMERS = "ModuleNotFoundError: No module named 'xformers'"
NEWER_TORCH = "ModuleNotFoundError: No module named 'torch.distributed.device_mesh'"
ON_WINDOWS = 'Traceback (most recent call last):\nFile "C:\\job\\a.py", line 1, in <module>\nmain()\n'


def given(log, listed=LISTED):
    pip = f'pip() {{ if [ "$1" = list ]; then echo "{listed}"; else echo "$@"; cat; fi; }}'
    line = explain(log).pip
    return subprocess.run(
        ["sh", "-c", f"{pip}; {line}"], input="", capture_output=True, text=True, check=True
    ).stdout.split()


def test_torch_stays_where_the_log_does_not_show_it():
    assert given(raised(NO_XFORMERS)) == ["install", "xformers", "torch==2.4.1"]
    assert given(raised(NO_XFORMERS), listed="numpy==2.1.0") == ["install", "xformers"]


def test_torch_takes_its_installed_companions_along():
    *_, torch, companion = given(raised(NEWER_TORCH))
    assert (torch.partition(",")[0], companion) == ("torch>=2.2.0", "torchvision")


def test_an_extension_is_compiled_again_in_its_installed_release():
    words = given(
        "ImportError: /e/flash_attn_2_cuda.cpython-311.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
    )
    assert words[-1] == "flash_attn==2.5.8"
    assert "--no-deps" in words


def test_a_lower_hub_lets_pip_move_the_installed_libraries_that_need_it():
    log = raised("ImportError: cannot import name 'cached_download' from 'huggingface_hub'")
    listed = "accelerate==1.6.0\ndatasets==4.1.0\ndatasets-extra==1.0\nnumpy==2.1.0"
    assert given(log, listed) == [
        "install",
        "huggingface-hub<0.26.0",
        "transformers",
        "accelerate",
        "datasets",
    ]


def test_a_range_that_holds_the_installed_release_changes_nothing():
    assert given(raised("ImportError: cannot import name 'AdamW' from 'transformers'")) == [
        "install",
        "transformers<4.50.0",
        "trl<0.18.0",
    ]


def test_an_old_diffusers_brings_a_hub_that_it_can_import():
    words = given(raised("ModuleNotFoundError: No module named 'diffusers.modeling_utils'"))
    assert words[2:] == ["huggingface-hub<0.26.0", "transformers"]


@pytest.mark.parametrize("error", [NO_XFORMERS, NEWER_TORCH])
def test_no_line_replaces_a_cuda_torch_on_windows(error):
    diagnosis = explain(ON_WINDOWS + error)
    assert diagnosis.pip is None
    assert "$(" not in diagnosis.fix


def test_no_line_asks_for_a_release_that_the_logs_python_cannot_have():
    log = raised(
        "ImportError: cannot import name 'GRPOConfig' from 'trl' (/e/lib/python3.8/site-packages/trl/__init__.py)"
    )
    diagnosis = explain(log)
    assert diagnosis.pip is None
    assert "needs Python 3.9 or later" in diagnosis.fix
    assert "--python 3.8" not in (diagnosis.command or "")


def test_a_notebook_is_told_to_restart():
    log = "Cell In[2], line 1\n----> 1 import peft\n\nModuleNotFoundError: No module named 'peft'"
    assert "Restart the notebook's kernel" in explain(log).fix


def test_a_name_that_torchaudio_lately_dropped_takes_torch_back_with_it():
    log = raised("AttributeError: module 'torchaudio' has no attribute 'AudioMetaData'")
    _, torchaudio, companion = given(log)
    assert (torchaudio.partition(",")[2], companion) == ("<2.9.0", "torchvision")
    assert torchaudio in explain(log).command


def test_a_name_that_torch_dropped_long_ago_moves_no_installed_torch():
    diagnosis = explain(raised("ModuleNotFoundError: No module named 'torch._six'"))
    assert (diagnosis.pip, diagnosis.command) == (None, None)
    assert "torch<2.0.0" in diagnosis.fix


def test_numpy_1_stays_where_one_package_wants_numpy_2():
    log = raised(
        "ImportError: pyarrow requires NumPy 2.0 or newer, found 1.26.4",
        "pyarrow/__init__.py <module> from pyarrow.lib import Table",
        top="import pyarrow",
    )
    assert given(log) == ["install", "pyarrow<26"]
    assert "numpy" not in explain(log).command


def test_an_old_bystander_does_not_take_flash_attn_back_to_1():
    error = (
        "ImportError: cannot import name 'flash_attn_unpadded_func' from 'flash_attn.flash_attn_interface'"
    )
    bystander = explain(
        raised(error, "transformer_engine/pytorch/a.py <module> import flash_attn_unpadded_func")
    )
    assert (bystander.pip, "<2" in (bystander.command or "")) == (None, False)
    assert "uninstall it" in bystander.fix
    assert given(raised(error))[-1] == "flash-attn<2.0.0"


def test_a_rebuild_says_how_to_refuse_the_ready_wheel():
    log = "ImportError: /e/flash_attn_2_cuda.cpython-311.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
    assert "FLASH_ATTENTION_FORCE_BUILD=TRUE" in explain(log).fix


NO_TRITON_COMMON = raised(
    "ModuleNotFoundError: No module named 'triton.common'", "unsloth/a.py <module> import triton.common"
)


@pytest.mark.parametrize("shown", ["", "triton==2.0.0\n"])
def test_unsloth_is_not_raised_where_torch_may_be_the_older_one(shown):
    diagnosis = explain(shown + NO_TRITON_COMMON)
    assert diagnosis.pip is None
    assert "2.1" in diagnosis.fix


@pytest.mark.parametrize(
    ("found", "nearest"), [("0.6.3.post1", "0.6.3"), ("0.8.2", "0.7.0"), ("0.2.7", "0.4.2")]
)
def test_the_nearest_of_the_supported_releases_is_taken(found, nearest):
    error = f"ValueError: vllm version {found} not supported. Currently supported versions are 0.4.2, 0.6.3 and 0.7.0"
    assert explain(error).pip.split()[2] == f"vllm=={nearest}"


def test_a_package_in_the_way_goes_first():
    error = "ImportError: tool needs a fork. Run this:\n  pip uninstall parts\n  pip install parts-fork\n"
    assert "First uninstall parts," in explain(error).fix


def test_a_frame_that_a_terminal_wrapped_gives_the_same_line():
    log = f"triton==3.0.0\n{NO_TRITON_COMMON}"
    assert (
        given(log.replace('.py", line', '.py",\n line'))
        == given(log)
        == ["install", "--upgrade", "unsloth", "unsloth-zoo", "torch==2.4.1"]
    )


def test_a_range_is_quoted_for_cmd_on_windows():
    error = "ImportError: cannot import name 'load_metric' from 'datasets'"
    assert explain(ON_WINDOWS + error).pip == 'pip install "datasets<3.0.0"'


def test_a_traceback_through_the_user_site_is_pointed_out():
    frames = (
        "torchaudio/a.py <module> load()",
        "/home/u/.local/lib/python3.11/site-packages/torch/_ops.py load CDLL(path)",
    )
    error = "OSError: libtorch_cuda_cpp.so: cannot open shared object file: No such file or directory"
    assert "PYTHONNOUSERSITE=1" in explain(raised(error, *frames)).fix
    assert "PYTHONNOUSERSITE=1" not in explain(raised(error, frames[0])).fix


def test_the_fsdp_of_a_librarys_call_is_torchs():
    error = "TypeError: __init__() got an unexpected keyword argument 'forward_prefetch'"
    log = raised(error, "transformers/trainer.py _wrap_model self.model = model = FSDP(")
    line = explain(log.replace("python3.11", "python3.9")).pip
    assert "'torch>=1.1" in line
    assert "accelerate" not in line


def test_a_tool_that_an_isolated_build_lacks_needs_the_isolation_off():
    frame = (
        "/tmp/pip-build-env-1/overlay/lib/python3.11/site-packages/setuptools/build_meta.py run exec(code)"
    )
    fix = explain(raised("ModuleNotFoundError: No module named 'pkg_resources'", frame, top=None)).fix
    assert "--no-build-isolation" in fix


def test_a_name_that_waits_for_another_package_lowers_nothing():
    log = raised("ImportError: cannot import name 'DummyOptim' from 'accelerate.utils'")
    assert given(log)[:3] == ["install", "--upgrade", "deepspeed"]


@pytest.mark.parametrize("shown", [False, True])
@pytest.mark.parametrize(
    ("torch", "taken"),
    [("1.13.1", "0.13.1"), ("2.0.1", "2.0.2"), ("2.4.1", "2.4.1"),
     ("2.11.0", "2.11.0"), ("2.12.1", "2.11.0"), ("2.15.0", "2.11.1")],
)  # fmt: skip
def test_pip_is_left_the_torchaudio_of_the_installed_torch(torch, taken, shown):
    log = "OSError: /e/torchaudio/lib/libtorchaudio.so: undefined symbol: _ZN2at4_ops9fft_irfft4call"
    *_, wanted, kept = given(f"torch=={torch}\n" * shown + log, listed=f"torch=={torch}+cu121")
    # What the releases declare: 2.11.0 names no torch.
    declared = {
        "0.13.1": "==1.13.1",
        "2.0.2": "==2.0.1",
        "2.4.1": "==2.4.1",
        "2.11.0": "",
        "2.11.1": ">=2.11",
    }
    offered = [one for one, needs in declared.items() if torch in SpecifierSet(needs)]
    assert (list(Requirement(wanted).specifier.filter(offered))[-1], kept) == (taken, f"torch=={torch}")


def test_a_matrix_that_gives_no_torchaudio_leaves_it_to_pip(monkeypatch):
    monkeypatch.setattr("envbuilder.matrix.catalog.Catalog.column", lambda *_: "")
    assert audio.beside({"torch": Requirement("torch<2.4")}) == audio.beside_the_installed() == "torchaudio"


def test_a_torch_that_moves_takes_its_own_torchaudio_and_vllm():
    listed = "torch==2.1.2\ntorchaudio==2.1.2\nvllm==0.3.3\nvllm-flash-attn==2.5.9\nxformers-more==1"
    assert given(raised(NEWER_TORCH), listed)[1:] == ["torch>=2.2.0,<2.4.0", "torchaudio<=2.3.1", "vllm"]


@pytest.mark.parametrize(
    "source", ["git+https://example.org/fork.git", "https://example.org/fork.whl", "git+"]
)
def test_a_fork_is_not_taken_from_pypi(source):
    error = (
        f"ImportError: Please install axolotl's fork using `pip install \"cut-cross-entropy[all] @ {source}"
    )
    diagnosis = explain(raised(error, "tool/a.py check raise ImportError("))
    assert (diagnosis.blame, diagnosis.pip, diagnosis.command) == ("environment", None, None)
    assert "line that the message gives" in diagnosis.fix


def test_a_missing_package_comes_with_the_names_that_the_line_imports():
    error = "ModuleNotFoundError: No module named 'mmcv'"
    assert given(raised(error, top="from mmcv import Config"))[2] == "mmcv-full<2.0.0"
    assert given(raised(error, top="import mmcv"))[2] == "mmcv"


def test_an_upgrade_stays_within_what_the_logs_torch_can_import():
    error = "AttributeError: module 'torchtune.models.llama3' has no attribute 'lora_llama3_70b'"
    assert given(f"torch==2.2.2\n{error}")[1] == "torchtune>=0.2.0,<=0.2.1"
    assert given(f"torch==2.4.1\n{error}")[1] == "torchtune>=0.2.0,<0.4.0"


def test_windows_is_not_told_to_use_apt():
    log = 'error: Microsoft Visual C++ 14.0 or greater is required. Get it with "Microsoft C++ Build Tools"'
    assert explain(log).fix.startswith("Install Microsoft's C++ Build Tools")


def test_every_setting_that_went_from_an_adapter_is_named():
    error = "TypeError: LoraConfig.__init__() got an unexpected keyword argument 'enable_lora'"
    fix = explain(raised(error, "peft/config.py from_pretrained config = config_cls(**kwargs)")).fix
    assert "`enable_lora` and `merge_weights`" in fix
