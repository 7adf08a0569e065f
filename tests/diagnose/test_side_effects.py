"""A cure must not keep the failing release, or break what worked. The logs are model-written."""

# ruff: noqa: E501 (log lines are long)

import pytest

from envbuilder.diagnose import explain
from tests.diagnose.test_cures import CONFLICT, KEYWORD, pins
from tests.diagnose.test_pip_line import ON_WINDOWS, given
from tests.diagnose.test_reasoning import raised

NO_MODULE = "ModuleNotFoundError: No module named '{}'"
NO_NAME = "ImportError: cannot import name '{}' from '{}'"
LAZY = "RuntimeError: Failed to import {} because of the following error (look up to see its traceback):\n{}"
PYBIND = "TypeError: causal_conv1d_fwd(): incompatible function arguments. The following argument types are supported:\n    1. (arg0: torch.Tensor, arg1: torch.Tensor, arg2: Optional[torch.Tensor], arg3: Optional[torch.Tensor], arg4: bool) -> torch.Tensor"

CURES = {
    # log, package, a release that works, releases that do not
    "a listed signature": (raised(PYBIND, "mamba_ssm/ops/a.py forward conv(x)"), "causal-conv1d", "1.2.0", "1.1.3"),
    "code for pydantic 2": ("AttributeError: 'FieldInfo' object has no attribute 'annotation'", "pydantic", "2.1.1", "1.10.13"),
    "code for pydantic 1": ("AttributeError: 'FieldInfo' object has no attribute 'required'", "deepspeed", "0.12.6", "0.9.2"),
    "an alias that came back": (NO_NAME.format("bool", "numpy"), "numpy", "1.23.5", "1.26.4 2.0.0"),
    "a name that left the stub early": ("AttributeError: module 'numpy' has no attribute 'bool8'", "numpy", "1.26.4", "2.0.0"),
    "a model that one release does not spell out": (NO_NAME.format("Qwen3Config", "transformers"), "transformers", "4.51.3", "4.50.3"),
    "a module named convert": ("AttributeError: module 'networkx' has no attribute 'from_numpy_matrix'", "networkx", "2.8.8", "3.0"),
    "a folder with no __init__": (NO_MODULE.format("sglang.srt.weight_sync"), "sglang", "0.4.10", "0.4.6 0.5.8"),
    "a distant library": (NO_NAME.format("read", "anndata"), "anndata", "0.11.4", "0.12.0"),
    "lost first releases": (NO_NAME.format("get_dataloader", "colossalai.utils"), "colossalai", "0.3.0", "0.1.0 0.4.0"),
    "an old address": (NO_MODULE.format("diffusers.models.unet_2d_blocks"), "diffusers", "0.25.1", "0.27.2"),
    "a long signature": (KEYWORD.format("EngineArgs.__init__", "worker_use_ray"), "vllm", "0.6.6", "0.7.0"),
    "the asker's time": (raised(NO_NAME.format("is_torch_npu_available", "transformers"), "FlagEmbedding/a.py <module> import x"), "transformers", "4.38.2", "4.32.1"),
    "a fallback that lingers": (raised(NO_NAME.format("SAVE_STATE_WARNING", "torch.optim.lr_scheduler"), "transformers/a.py <module> import x").replace("3.11", "3.8"), "transformers", "4.6.1", "4.0.0 4.44.2"),
    "a neighbour under a lazy import": (LAZY.format("transformers.trainer", "cannot import name 'shard_checkpoint' from 'transformers.modeling_utils'"), "transformers", "4.46.3", "4.47.0"),
    "a new argument": ("TypeError: seed_worker() missing 2 required positional arguments: 'num_workers' and 'rank'", "transformers", "4.51.3", "4.52.4"),
    "a wrapped message": ("RuntimeError: EngineArgs.__init__() got an unexpected keyword argument 'compilation_config'", "vllm", "0.7.3", "0.6.1"),
    "Lightning's trainer": (KEYWORD.format("__init__", "progress_bar_refresh_rate"), "pytorch-lightning", "1.6.5", "1.7.0"),
    "Lightning 1's numpy": (KEYWORD.format("__init__", "progress_bar_refresh_rate"), "numpy", "1.26.4", "2.0.0"),
    "a rejected range": ("AssertionError: It is not compatible with transformers>=4.27, run pip install transformers==4.25 to downgrade", "transformers", "4.25", "4.27.0"),
    "a stated ceiling": ("AssertionError: FlashAttention maximum version 2.5.8 is supported.", "flash-attn", "2.5.8", "2.6.0"),
    "a full-width colon": ("ImportError\uff1acannot import name 'load_metric' from 'datasets'", "datasets", "2.21.0", "3.0.0"),
    "a first line with no rank": ("ValidationError: 1 validation error for DeepSpeedZeroConfig\n[rank3]: stage3_prefetch_bucket_size\n[rank3]: Input should be a valid integer, got a number with a fractional part", "deepspeed", "0.14.4", "0.15.0"),
    "two attention results": (raised("ValueError: too many values to unpack (expected 2)", "transformers/models/whisper/modeling_whisper.py forward hidden_states, self_attn_weights = self.self_attn("), "transformers", "4.53.3", "4.54.0"),
}  # fmt: skip


@pytest.mark.parametrize(("log", "package", "good", "bad"), CURES.values(), ids=CURES)
def test_the_pin_leaves_the_failing_releases(log, package, good, bad):
    assert list(pins(explain(log).pip, None)[package].filter([good, *bad.split()])) == [good]


@pytest.mark.parametrize("module", ["lightning", "accelerate"])
def test_a_package_that_asks_for_a_newer_torch_leaves_the_installed_one(module):
    assert given(raised(NO_MODULE.format(module))) == [
        "install",
        module,
        "-c",
        "/dev/stdin",
        "torch==2.4.1+cu121",
    ]


def test_torch_is_not_named_where_nothing_would_move_it():
    assert given(raised(NO_MODULE.format("einops"))) == ["install", "einops"]


def test_windows_is_told_to_hold_torch():
    diagnosis = explain(ON_WINDOWS + NO_MODULE.format("lightning"))
    assert (diagnosis.pip, "torch==VERSION" in diagnosis.fix) == ("pip install lightning", True)


def test_a_release_for_one_torch_takes_torchvision_along():
    words = given("ImportError: please install xformers==0.0.27")
    assert words[1:] == ["xformers==0.0.27", "torch==2.3.1", "torchvision"]


def test_no_pin_removes_the_model_that_was_running():
    error, line = "TypeError: cannot unpack non-iterable NoneType object", "cos, sin = position_embeddings"
    old, new = (
        explain(raised(error, f"transformers/models/{name}/a.py forward {line}"))
        for name in ("llama", "qwen3")
    )
    assert "transformers<4.48" in old.pip
    assert (new.pip, new.command, "qwen3 only from 4.51" in new.fix) == (None, None, True)


def test_a_ceiling_that_this_python_must_meet_is_not_printed():
    log = raised(
        "ValueError: `.to` is not supported for `4-bit` models.",
        "accelerate/big_modeling.py dispatch_model go()",
    )
    assert "accelerate<1.2" in explain(log).pip
    assert explain(log.replace("3.11", "3.8")).pip is None


def test_a_shared_package_is_not_lowered_for_a_bystander():
    bystander = CONFLICT.format("typing-extensions", "==4.5.0", "4.13.2")
    log = bystander + CONFLICT.format("tokenizers", ">=0.21", "0.15.2").replace("tool", "transformers")
    assert set(pins(explain(log).pip, None)) == {"tokenizers"}
    assert "typing-extensions==4.5.0" in explain(bystander).pip


def test_a_package_that_is_newer_than_torch_is_not_raised():
    error = "AttributeError: 'builtin_function_or_method' object has no attribute 'default'"
    diagnosis = explain(
        raised(error, "torch_geometric/index.py <module> @use(aten.clone.default)", top="import x")
    )
    assert (diagnosis.kind, diagnosis.pip) == ("newer-than-torch", None)


def test_a_notice_after_the_error_gives_no_pin():
    error = "partially initialized module 'torchvision' has no attribute 'extension'\nUpgrade flash-attn to 2.6.3 or higher"
    assert set(pins(explain(LAZY.format("transformers.trainer", error)).pip, None)) == {"torchvision"}


@pytest.mark.parametrize(
    ("error", "library"),
    [
        ("cannot import name 'is_fairscale_available' from 'transformers.integrations'", "transformers"),
        ("cannot import name '_center' from 'numpy._core.umath'", "numpy"),
    ],
)
def test_a_library_that_misses_its_own_name_is_installed_again(error, library):
    assert (
        given(LAZY.format("transformers.trainer", error), listed=f"{library}==1.2.3")[-1]
        == f"{library}==1.2.3"
    )


@pytest.mark.parametrize(
    ("log", "word"),
    [
        ("ImportError: You need to install it using 'pip install sklearn'", "scikit-learn"),
        (NO_MODULE.format("transformer_engine"), "transformer-engine[pytorch]"),
        (NO_MODULE.format("megatron.bridge"), "megatron-bridge"),
        (NO_MODULE.format("pinocchio"), "pin"),
    ],
)
def test_a_package_goes_by_the_name_that_works_on_pypi(log, word):
    assert word in given(log)


@pytest.mark.parametrize(
    ("module", "home"),
    [
        ("pytorch_lightning.utilities.distributed", None),
        ("transformers.deepspeed", "transformers.integrations.deepspeed"),
    ],
)
def test_a_plain_word_elsewhere_is_no_new_address(module, home):
    fix = explain(NO_MODULE.format(module)).fix
    assert (fix.partition("It is now ")[2].partition(". ")[0] or None) == home


def test_the_vllm_for_this_torch_keeps_transformers_major_release():
    log = "ImportError: /e/site-packages/vllm/_C.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
    assert given(log, listed="torch==2.2.1\ntransformers==4.38.2")[2:] == [
        "vllm",
        "torch==2.2.1",
        "transformers==4.*",
    ]


def test_an_upgrade_stops_before_it_needs_a_newer_torch():
    line = explain("AttributeError: module 'torchtune.models.llama3' has no attribute 'lora_llama3_70b'").pip
    assert list(pins(line, None)["torchtune"].filter(["0.1.1", "0.2.1", "0.3.1"])) == ["0.2.1"]


@pytest.mark.parametrize(
    ("log", "blame"),
    [
        (raised(NO_MODULE.format("apex.optimizers.FusedAdam")), "unknown"),
        ("Exception training model: 'cannot import name 'load_metric' from 'datasets''.", "environment"),
        (
            raised(
                "AssertionError: not possible", "/job/ui.py train assert not shared.cmd_opts.lowvram, 'no'"
            ),
            "config",
        ),
        ("./run.sh: line 15: 1126 Killed: 9 python train.py", "host"),
    ],
)
def test_the_blame_for_a_rarer_form(log, blame):
    assert explain(log).blame == blame


def test_an_old_pythons_torch_is_held_below_any_floor():
    log = raised("ModuleNotFoundError: No module named 'pytorch_lightning.utilities.cloud_io'")
    assert "torch==2.4.1" not in given(log)
    assert "torch==2.4.1" in given(f"{log}\npython      3.7.16      h7a1cb2a_0")


@pytest.mark.parametrize(("source", "denied"), [("accelerator.trackers[0]", False), ("self.rows[0]", True)])
def test_what_is_installed_can_empty_a_librarys_list(source, denied):
    fix = explain(raised("IndexError: list index out of range", top=source)).fix
    assert ("will not help" in fix) == denied
