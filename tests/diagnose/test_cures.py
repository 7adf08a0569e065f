"""The pin that mends a clash. The logs are model-written."""

# ruff: noqa: E501 (log lines are long)

import random
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from envbuilder.diagnose import explain, history, lookup, modules
from envbuilder.diagnose.model import report
from envbuilder.matrix import load_matrix
from tests.diagnose.test_reasoning import raised

KNOWN = load_matrix().catalog.known
KEYWORD = "TypeError: {}() got an unexpected keyword argument '{}'"
REQUIRED = "ImportError: {0}{1} is required for a normal functioning of this module, but found {0}=={2}.\n"
CONFLICT = "tool 1.0 requires {0}{1}, but you have {0} {2} which is incompatible.\n"


def unconstrained(line):
    return line.rpartition("' | ")[2].replace(" -c /dev/stdin", "")


def pins(line, after):
    words = shlex.split(unconstrained(line.partition(" $(")[0]))
    chosen = words[2:] if after is None else [words[n + 1] for n, word in enumerate(words) if word == after]
    return {one.name: one.specifier for one in (Requirement(w) for w in chosen if not w.startswith("-"))}


CURES = {
    # log, package, a release that works, releases that do not
    "name came": (raised("ImportError: cannot import name 'HybridCache' from 'transformers'", "trl/a.py <module> import x"), "transformers", "4.44.2", "4.37.2 5.2.0"),
    "name went": (raised("ImportError: cannot import name 'load_metric' from 'datasets'"), "datasets", "2.21.0", "3.0.0"),
    "module went": (raised("ModuleNotFoundError: No module named 'transformers.deepspeed'"), "transformers", "4.45.2", "4.47.0"),
    "torch stays": (raised("ImportError: cannot import name 'log' from 'torch.distributed.elastic.agent.server.api'", "deepspeed/agent.py <module> import x"), "deepspeed", "0.14.4", "0.14.0"),
    "argument went": (raised(KEYWORD.format("TrainingArguments.__init__", "evaluation_strategy")), "transformers", "4.50.3", "4.51.0"),
    "inherited argument": (raised(KEYWORD.format("Seq2SeqTrainingArguments.__init__", "eval_strategy")), "transformers", "4.41.0", "4.40.2"),
    "argument came and went": (raised(KEYWORD.format("Accelerator.__init__", "use_seedable_sampler"), "transformers/trainer.py make Accelerator("), "accelerate", "0.27.2", "0.21.0 1.0.0"),
    "old Python": (raised(KEYWORD.format("__init__", "dispatch_batches"), "transformers/trainer.py make self.a = Accelerator("), "accelerate", "0.34.2", "1.0.0"),
    "behind a decorator": (raised(KEYWORD.format("SFTTrainer.__init__", "tokenizer"), "transformers/utils/deprecation.py wrapped_func return func(*args, **kwargs)"), "trl", "0.12.2", "0.16.0"),
    "kept by a decorator": (raised(KEYWORD.format("hf_hub_download", "use_auth_token")), "huggingface-hub", "0.34.0", "1.0.0"),
    "attribute": (raised("AttributeError: 'DynamicCache' object has no attribute 'get_max_length'"), "transformers", "4.47.1", "4.52.4"),
    "override": (raised(KEYWORD.format("Mine.compute_loss", "num_items_in_batch"), "transformers/trainer.py training_step self.compute_loss("), "transformers", "4.45.2", "4.47.0"),
    "names of a module that went": (raised("ModuleNotFoundError: No module named 'diffusers.hub_utils'", top="from diffusers.hub_utils import init_git_repo"), "diffusers", "0.6.0", "0.11.1"),
    "attribute of a subclass": (raised("AttributeError: 'MyGRPOTrainer' object has no attribute 'num_iterations'", top="n = self.num_iterations"), "trl", "0.16.0", "0.15.2"),
    "flag": (raised("ValueError: Some specified arguments are not used by the HfArgumentParser: ['--evaluation_strategy', 'no']"), "transformers", "4.50.3", "4.51.0"),
    "model type": (raised("ValueError: The checkpoint has model type `qwen2_vl` but Transformers does not recognize this architecture."), "transformers", "4.45.2", "4.44.2"),
    "a class of two libraries": (raised(KEYWORD.format("Trainer.__init__", "tokenizer"), "trl/trainer/sft_trainer.py __init__ super().__init__("), "transformers", "4.57.1", "5.0.0"),
    "as a forum sets it": ("TypeError: TrainingArguments.init() got an unexpected keyword argument \u2018evaluation_strategy\u2019", "transformers", "4.50.3", "4.51.0"),
    "a hook, with no frames": (KEYWORD.format("_set_gradient_checkpointing", "enable"), "transformers", "4.34.1", "4.35.0"),
    "tokenizer's own field": (raised("AttributeError: 'MyTokenizer' object has no attribute 'marks'", "transformers/tokenization_utils.py __init__ self._add_tokens(", "/job/tok.py _add_tokens if x in self.marks:"), "transformers", "4.33.3", "4.34.0"),
    "the message also says to upgrade": (REQUIRED.format("tokenizers", ">=0.19,<0.20", "0.21.0") + "Try: `pip install transformers -U`", "tokenizers", "0.19.1", "0.21.0"),
    "a later name in the line": (raised("ImportError: cannot import name 'HfFolder' from 'huggingface_hub'", top="from huggingface_hub import HfFolder, cached_download"), "huggingface-hub", "0.25.2", "0.26.0 1.0.0"),
    "wrapped by a terminal": ("TypeError: SFTConfig.__init__() got an unexpected keyword argument\n'max_seq_length'", "trl", "0.19.1", "0.20.0"),
    "a private method lost an argument": ("TypeError: Trainer._save_checkpoint() takes 3 positional arguments but 4 were given", "transformers", "4.45.2", "4.47.1"),
    "cut before its last quote": ("ImportError: cannot import name 'packaging' from 'pkg_resources", "setuptools", "69.5.1", "70.0.0"),
    "neighbour": (raised("ModuleNotFoundError: No module named 'pytorch_lightning.utilities.distributed'"), "pytorch-lightning", "1.7.7", "2.1.0"),
    "attribute of a model": (raised("AttributeError: 'GLMForCausalLM' object has no attribute '_extract_past_from_model_output'"), "transformers", "4.46.3", "4.52.4"),
    "tokenizer": (raised("ValueError: Tokenizer class GemmaTokenizer does not exist or is not currently imported.", "transformers/models/auto/tokenization_auto.py from_pretrained raise ValueError("), "transformers", "4.38.2", "4.37.2"),
    "a neighbour's method": (raised("AttributeError: 'FigureCanvasAgg' object has no attribute 'tostring_rgb'"), "matplotlib", "3.8.4", "3.10.0"),
    "named otherwise on PyPI": (raised("AttributeError: module 'PIL.Image' has no attribute 'LINEAR'"), "pillow", "9.5.0", "10.0.0"),
    "gone long ago": (raised("ModuleNotFoundError: No module named 'transformers.modeling_bert'"), "transformers", "3.5.1", "4.0.0"),
    "Python 3.6 names no module": (raised("ImportError: cannot import name 'load_metric'", top="from datasets import load_metric"), "datasets", "2.21.0", "3.0.0"),
    "argument now required": (raised("TypeError: PPOTrainer.__init__() missing 1 required positional argument: 'reward_model'"), "trl", "0.11.4", "0.12.0"),
    "outgrown subclass": (raised("AttributeError: 'OldTrainer' object has no attribute 'is_deepspeed_enabled'", "transformers/trainer_pt_utils.py rate if self.is_deepspeed_enabled:"), "transformers", "4.28.1", "4.31.0"),
    "model type taken": (raised("ValueError: 'llava' is already used by a Transformers config, pick another name."), "transformers", "4.31.0", "4.36.0"),
    "stated removal": (raised("NotImplementedError: Support for `on_end` has been removed in v2.0.0.", "pytorch_lightning/checks.py verify raise NotImplementedError("), "pytorch-lightning", "1.9.5", "2.0.0"),
    "no such release": ("ERROR: Could not find a version that satisfies the requirement timm==0.4.8 (from versions: 0.4.5, 0.4.9, 0.4.12)", "timm", "0.4.9", "0.4.8 0.4.12"),
    "pip quotes the request": ("ERROR: Cannot install tool and tokenizers==0.7.0 because these package versions have conflicting dependencies.\nThe conflict is caused by:\n tool 1.0 depends on tokenizers==0.5.2", "tokenizers", "0.5.2", "0.7.0"),
    "no class": ("ERROR failed to load: cannot import name 'load_metric' from 'datasets'", "datasets", "2.21.0", "3.0.0"),
    "no traceback": ("ImportError: cannot import name 'log' from 'torch.distributed.elastic.agent.server.api'", "deepspeed", "0.14.4", "0.14.0"),
    "stated range": (REQUIRED.format("deepspeed", ">=0.10.0,<=0.16.9", "0.17.2"), "deepspeed", "0.16.9", "0.17.2"),
    "stated floor": (raised("ImportError: This needs `accelerate>=0.26.0`: Please run `pip install 'accelerate>=0.26.0'`"), "accelerate", "0.26.1", "0.25.0 1.16.0"),
    "pip's warning": (CONFLICT.format("torch", "==2.4.0", "2.2.0"), "torch", "2.4.0", "2.2.0"),
    "pip's refusal": ("The conflict is caused by:\n The user requested numpy==2.1.0\n tool 1.0 depends on numpy<2 and >=1.20\nERROR: ResolutionImpossible", "numpy", "1.26.4", "2.1.0"),
    "uv's refusal": ("No solution found when resolving dependencies:\n Because tool==1.0 depends on torch==2.5.1 and you require torch==2.3.0, we can conclude", "torch", "2.5.1", "2.3.0"),
}  # fmt: skip


@pytest.mark.parametrize("name", CURES)
def test_the_pin_takes_a_release_that_works(name, accepted):
    log, package, good, bad = CURES[name]
    diagnosis = explain(log)
    assert diagnosis.blame == "environment"
    within = pins(diagnosis.pip, None)[package]
    assert [version for version in (good, *bad.split()) if version in within] == [good]
    stack = accepted(diagnosis.command)
    if hasattr(stack, package) and package != "numpy":
        assert getattr(stack, package) not in bad.split()
    else:
        assert pins(diagnosis.command, "--with")[package] == within
    assert report(diagnosis).index("pip install") < report(diagnosis).index("envbuilder make")


def test_torch_is_not_lowered_for_an_old_library():
    log = raised(
        "ModuleNotFoundError: No module named 'torch._six'", "deepspeed/runtime/utils.py <module> import x"
    )
    assert unconstrained(explain(log).pip) == "pip install --upgrade deepspeed"


def test_torch_gets_its_own_triton_back():
    error = "ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'"
    assert explain(raised(error, "torch/_inductor/codecache.py key import x")).pip == "pip install torch"


def test_a_name_that_a_library_never_imported_leads_to_its_package():
    log = raised("NameError: name 'LoraConfig' is not defined", "trl/trainer/utils.py config LoraConfig(")
    assert unconstrained(explain(log).pip) == "pip install --upgrade peft"


def test_both_sides_are_named_with_their_bounds():
    error = "ImportError: cannot import name 'EncoderDecoderCache' from 'transformers'"
    diagnosis = explain(raised(error, "peft/peft_model.py <module> import x"))
    assert "peft needs transformers.EncoderDecoderCache, which transformers has from 4.43" in diagnosis.cause
    assert "Lower peft, or raise transformers (transformers>=4.43.0" in diagnosis.fix
    assert diagnosis.pip == "pip install 'peft<0.14.0'"


@pytest.mark.parametrize(
    "log",
    [
        raised("ImportError: cannot import name 'AutoTokeniser' from 'transformers'"),
        raised(KEYWORD.format("TrainingArguments.__init__", "lerning_rate")),
        raised(KEYWORD.format("Net.forward", "attention_mask"), "transformers/trainer.py compute_loss model(**inputs)"),
        raised("AttributeError: 'Trainer' object has no attribute 'fit'"),
        raised("AttributeError: 'AutoModelForCausalLMWithValueHead' object has no attribute 'warnings_issued'", "trl/trainer/grpo_trainer.py __init__ model.warnings_issued[key] = True"),
        raised("AttributeError: 'LlamaForCausalLM' object has no attribute 'peft_config'"),
        raised("ImportError: cannot import name 'Dataloader' from 'torch.utils.data' (/e/site-packages/torch/utils/data/__init__.py)"),
        raised("ImportError: cannot import name 'LlamaDecoderLayer' from 'transformers'"),
        raised("AttributeError: module 'PIL' has no attribute 'Image'"),
        raised("AttributeError: module 'bitsandbytes' has no attribute 'optim'"),
        raised("AttributeError: module 'sklearn' has no attribute 'metrics'"),
        raised("AttributeError: module 'cv2' has no attribute 'imreed'"),
        raised("AttributeError: 'Trainer' object has no attribute 'train_dataloader'", "/job/loop.py fit for x in self.train_dataloader:"),
        raised(KEYWORD.format("Timer.on_step_end", "model"), "transformers/trainer_callback.py call_event result = getattr(callback, event)("),
        raised(KEYWORD.format("reward_func", "prompts"), "trl/trainer/grpo_trainer.py score out = reward_func(prompts=prompts)"),
        "TypeError: MyTrainer.prepare() missing 1 required positional argument: 'batch'",
        "RuntimeError: Failed to import mine.net because of the following error (look up to see its traceback):\ninvalid syntax",
        "transformers version: 4.40.0\n" + raised("ImportError: cannot import name 'AdamW' from 'transformers'"),
    ],
)  # fmt: skip
def test_a_mistake_in_the_program_gets_no_pin(log):
    diagnosis = explain(log)
    assert diagnosis.blame != "environment"
    assert (diagnosis.pip, diagnosis.command) == (None, None)
    assert "will not help" not in diagnosis.fix


def test_a_package_for_one_torch_does_not_move_torch():
    log = "torch version: 2.4.1\n" + raised("ModuleNotFoundError: No module named 'xformers'")
    assert explain(log).pip == "pip install xformers torch==2.4.1"


def test_a_messages_bare_upgrade_does_not_join_its_bound():
    log = REQUIRED.format("tokenizers", ">=0.19,<0.20", "0.21.0") + "Try: `pip install transformers -U`"
    assert set(pins(explain(log).pip, None)) == {"tokenizers"}


def test_a_conflict_names_the_two_that_disagree():
    log = "ERROR: ResolutionImpossible\n a 1.0 depends on torch==2.4.1\n b 2.0 depends on torch>=1.4\n c 3.0 depends on torch==2.3.1\n"
    diagnosis = explain(log)
    assert "a 1.0 needs torch==2.4.1 and c 3.0 needs torch==2.3.1" in diagnosis.fix
    assert diagnosis.pip is None


def test_a_subclass_with_no_frames_gets_both_ways_and_no_pin():
    diagnosis = explain("AttributeError: 'MyGRPOTrainer' object has no attribute 'num_iterations'")
    assert "install trl<0.16.0. If it is older, install trl>=0.16.0" in diagnosis.fix
    assert diagnosis.pip is None


def test_a_name_that_moved_is_found_and_torch_is_not_lowered():
    diagnosis = explain(
        raised("ModuleNotFoundError: No module named 'torchvision.transforms.functional_tensor'")
    )
    assert diagnosis.fix.startswith("It is now torchvision.transforms._functional_tensor.")
    assert diagnosis.pip is None


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        ("ERROR: ResolutionImpossible\n" + "".join(f" tool 0.{n} depends on torch>=1.4\n" for n in range(4)), "The index has no torch"),
        ("ERROR: Could not find a version that satisfies the requirement decord (from versions: none)", "The index has no decord"),
        ("ERROR: Could not find a version that satisfies the requirement triton<3 (from versions: none)", "only for Linux"),
        ("ERROR: Could not find a version that satisfies the requirement torch==2.0.1+cu118 (from versions: 2.0.1, 2.1.0)", "download.pytorch.org/whl/cu118`"),
        ("ERROR: Could not find a version that satisfies the requirement nvidia-cudnn-cu12==8.9.2.26 (from versions: 8.9.4.25)", "Delete nvidia-cudnn-cu12"),
        ("ERROR: Ignored the following versions: 0.1.0 Requires-Python <3.12,>=3.8\nERROR: Could not find a version that satisfies the requirement tool (from versions: none)", "tool needs a Python of <3.12,>=3.8"),
        ("ERROR: tool-2.7-cp310-cp310-linux_x86_64.whl is not a supported wheel on this platform.", "for Python 3.10 on linux_x86_64"),
        ("No solution found when resolving dependencies:\n Because there is no version of pillow==11.1.0 and your project depends on pillow==11.1.0", "--index-strategy"),
        ("The conflict is caused by:\n The user requested torch==2.0.1\n finder 2.36.1 depends on torch<2 and >=1.7.1", "Unpin finder"),
        ("LibMambaUnsatisfiableError: Encountered problems while solving:\n - package python-3.11.4-h9_0 is excluded by strict repo priority", "channel_priority flexible"),
        ("huggingface-hub     0.24.6\n" + raised("ImportError: cannot import name 'split_torch_state_dict_into_shards' from 'huggingface_hub' (/opt/conda/lib/python3.8/site-packages/huggingface_hub/__init__.py)"), "install huggingface-hub==0.24.6 there"),
        ("ERROR: Could not find a version that satisfies the requirement part==1.1 (from tool) (from versions: 1.4, 1.5)", "Use another release of tool"),
        (raised("TypeError: 'type' object is not subscriptable"), "3.10 or later"),
        (raised("ValueError: mutable default <class 'a.Config'> for field b is not allowed"), "Use Python 3.10."),
        ("ImportError: /e/site-packages/transformer_engine_extensions.cpython-310.so: undefined symbol: _ZN3c104cuda", "pip uninstall transformer-engine"),
        (raised("ModuleNotFoundError: No module named 'fused_layer_norm_cuda'"), "APEX_CUDA_EXT=1"),
        (raised("ModuleNotFoundError: No module named 'tuner'", "/job/Tuner-main/examples/a.py <module> import tuner", top=None), "put /job/Tuner-main on PYTHONPATH"),
    ],
)  # fmt: skip
def test_where_no_pin_would_help_the_advice_says_what_would(log, advice):
    diagnosis = explain(log)
    assert advice in diagnosis.fix
    assert diagnosis.pip is None


def test_a_slip_gets_its_spelling():
    diagnosis = explain(raised("ImportError: cannot import name 'Loraconfig' from 'peft'"))
    assert (diagnosis.blame, diagnosis.fix) == ("code", "Write LoraConfig.")


def test_a_binary_is_known_by_its_file():
    diagnosis = explain(
        "ImportError: /e/flash_attn_2_cuda.cpython-311.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
    )
    assert "flash-attn" in diagnosis.fix.partition(".")[0]
    assert diagnosis.command == "envbuilder make --with flash-attn"


@pytest.mark.parametrize(
    "log",
    [
        "job.sh: line 3: torchrun: command not found",
        "nvcc: command not found",
        REQUIRED.format("torch", "<1.13", "2.4.1"),
        CONFLICT.format("numpy", "<2", "2.1.0") + CONFLICT.format("numpy", ">=2.2", "2.1.0"),
    ],
)
def test_no_command_where_it_would_not_help(log):
    diagnosis = explain(log)
    assert (diagnosis.blame, diagnosis.command) == ("environment", None)


def test_a_logs_text_stays_text():
    diagnosis = explain(raised("ImportError: Please install it: pip install thing;reboot $(id)"))
    assert unconstrained(diagnosis.pip) == "pip install --upgrade thing"


def test_a_message_with_a_remedy_is_quoted():
    error = "ValueError: The two strategies differ. Please set save_strategy to epoch."
    fix = explain(raised(error, "transformers/training_args.py __post_init__ raise ValueError(")).fix
    assert fix == 'The message says what to do: "Please set save_strategy to epoch."'


def test_a_container_passes_the_blame_to_the_program():
    container = "transformers/tokenization_utils_base.py __getitem__ return self.data[item]"
    diagnosis = explain(
        raised("KeyError: 'labels'", "/job/data.py collate return batch['labels']", container)
    )
    assert (diagnosis.blame, diagnosis.where) == ("code", "/job/data.py, line 17, in collate")


def test_a_failed_write_is_the_hosts():
    assert (
        explain(
            raised("RuntimeError: File out/a.pt cannot be opened.", "torch/serialization.py save f()")
        ).blame
        == "host"
    )


def test_every_librarys_history_loads():
    assert {"transformers", "accelerate", "peft", "trl", "datasets", "diffusers", "vllm", "torch"} < set(
        history.libraries()
    )
    assert all(history.matching(library, rf"{library}\.\w+") for library in history.libraries())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(data=st.data(), field=st.sampled_from(["torch", "deepspeed", "bitsandbytes", "numpy"]))
def test_no_command_keeps_a_version_that_its_log_rejects(data, field, accepted):
    found, bound = data.draw(st.lists(st.sampled_from(KNOWN[field]), min_size=2, max_size=2, unique=True))
    newer = KNOWN[field].index(found) < KNOWN[field].index(bound)
    within = data.draw(st.sampled_from(["==", "<=" if newer else ">="])) + bound
    log = f"torch version: {found if field == 'torch' else data.draw(st.sampled_from(KNOWN['torch']))}\n"
    log += data.draw(st.sampled_from([REQUIRED, CONFLICT])).format(field, within, found)
    log += data.draw(st.sampled_from(["", raised("OSError: CUDA_HOME does not exist")]))
    diagnosis, allowed = explain(log), Requirement(field + within).specifier
    assert diagnosis.blame == "environment"
    if diagnosis.pip:
        assert found not in pins(diagnosis.pip, None)[field]
    if diagnosis.command and field == "numpy":
        assert found not in pins(diagnosis.command, "--with")[field]
    elif diagnosis.command:
        assert getattr(accepted(diagnosis.command), field) in allowed


SITE = "/e/lib/python3.11/site-packages"


def imported_by(path, source, error):
    return f'Traceback (most recent call last):\n  File "{path}", line 3, in <module>\n    {source}\n{error}'


@pytest.mark.parametrize(
    "log",
    [
        imported_by(
            "/job/a.py",
            "from nowhere import fit",
            f"ImportError: cannot import name 'fit' from 'nowhere' ({SITE}/nowhere/__init__.py)",
        ),
        imported_by(
            f"{SITE}/nowhere/a.py", "import other.b", "ModuleNotFoundError: No module named 'other.b'"
        ),
        imported_by(f"{SITE}/trl/a.py", "import nowhere", "ModuleNotFoundError: No module named 'nowhere'"),
        f"ImportError: {SITE}/simple_knn/_C.cpython-311.so: undefined symbol: _ZN2at4_ops5zeros4call",
    ],
)
def test_no_make_command_that_would_lack_the_package_at_fault(log):
    diagnosis = explain(log)
    assert (diagnosis.blame, diagnosis.command) == ("environment", None)


def test_a_library_that_cannot_import_its_own_name_is_installed_again():
    error = f"ImportError: cannot import name 'Fresh' from 'trl.import_utils' ({SITE}/trl/import_utils.py)"
    diagnosis = explain(imported_by(f"{SITE}/trl/a.py", "from .import_utils import Fresh", error))
    assert diagnosis.kind == "mixed-releases"
    assert "--force-reinstall" in diagnosis.pip


def test_the_folder_for_the_path_is_the_one_above_the_package():
    error = "ModuleNotFoundError: No module named 'open_x'"
    log = imported_by("/job/open-x-vision/src/open_x/train.py", "import open_x", error)
    assert "put /job/open-x-vision/src on PYTHONPATH" in explain(log).fix


def test_a_conflict_that_pkg_resources_reports_is_obeyed():
    conflict = (
        f"(numba 0.55.2 ({SITE.replace('3.11', '3.10')}), Requirement.parse('numba==0.55.1'), {{'TTS'}})"
    )
    assert explain(f"pkg_resources.ContextualVersionConflict: {conflict}").pip == "pip install numba==0.55.1"


def test_a_compiler_may_speak_another_language():
    log = "string_view.h:10:23: fatal error: string_view: Datei oder Verzeichnis nicht gefunden"
    assert explain(log).kind == "gcc-too-old"


@pytest.mark.parametrize(
    "error", ["ValueError: this mode is gone", "SyntaxError: invalid syntax", "OSError: no"]
)
def test_an_error_that_another_release_could_cure_is_not_ruled_out(error):
    assert "will not help" not in explain(imported_by("/job/a.py", "np.parse(text)", error)).fix


def test_a_missing_package_keeps_the_range_that_the_install_asked_for():
    setup = imported_by(
        "/tmp/pip-install-a/b_1/setup.py", "import numpy", "ModuleNotFoundError: No module named 'numpy'"
    )
    assert explain(f"Collecting numpy<2,>=1.21\n{setup}").pip == "pip install 'numpy>=1.21,<2'"


def test_an_archive_that_lacks_its_own_module_is_not_the_programs_fault():
    error = "ModuleNotFoundError: No module named 'scripts'"
    diagnosis = explain(imported_by("/tmp/pip-install-a/b_1/setup.py", "from scripts.utils import cc", error))
    assert diagnosis.blame == "environment"
    assert "clone of its repository" in diagnosis.fix


def test_a_package_for_python_2_is_removed_and_not_fed():
    error = "ModuleNotFoundError: No module named 'exceptions'"
    assert explain(imported_by(f"{SITE}/old/a.py", "import exceptions", error)).fix.startswith("Uninstall")
    assert explain(imported_by("/job/a.py", "import exceptions", error)).kind != "python-2-package"


def test_a_script_with_crlf_line_endings(tmp_path):
    (tmp_path / "run.sh").write_bytes(b"set -e\r\n\r\necho\r\n")
    ran = subprocess.run(
        ["bash", "run.sh"], cwd=tmp_path, capture_output=True, text=True, env={"LC_ALL": "C"}
    )
    assert explain(ran.stderr).kind == "windows-line-endings"


def test_a_failed_install_counts_before_pips_earlier_report_of_a_conflict():
    log = CONFLICT.format("torch", "==2.5.1", "1.13.0")
    log += "ERROR: Could not find a version that satisfies the requirement timm==0.4.8 (from versions: 0.4.9)"
    assert explain(log).pip == "pip install timm==0.4.9"


def test_a_message_is_known_without_its_backticks():
    plain = explain("ValueError: rope_scaling must be a dictionary with two fields")
    assert plain.pip == explain("ValueError: `rope_scaling` must be a dictionary with two fields").pip
    assert "transformers>=4.43.1" in plain.pip


@pytest.mark.parametrize(
    "log",
    [
        raised("KeyError: 'type'", top="kind = self.config.rope_scaling['type']"),
        raised("RuntimeError: expected scalar type Half but found Float"),
    ],
)
def test_a_value_that_a_library_made_rules_out_no_environment(log):
    assert "will not help" not in explain(log).fix


def test_a_file_hides_no_package_that_is_not_found():
    log = imported_by("/job/models/wan.py", "import wan.t5", "ModuleNotFoundError: No module named 'wan'")
    assert explain(log).kind == "missing-module"


def test_an_error_in_code_that_unsloth_rewrote():
    log = raised("NameError: name 'step' is not defined", "unsloth/a.py train go()", "tool/b.py go step()")
    assert explain(log).blame == "environment"
    log = raised(
        "AttributeError: 'A' object has no attribute 'b'", "unsloth/a.py train go()", "tool/b.py go x.b"
    )
    assert "unsloth unsloth-zoo" in explain(log).pip


def test_an_installed_package_that_hides_the_programs_own_is_not_raised():
    error = f"ImportError: cannot import name 'Net' from 'models.a' ({SITE}/models/a.py)"
    diagnosis = explain(
        raised(error, "models/__init__.py <module> from .a import Net", top="import models.b")
    )
    assert (diagnosis.kind, diagnosis.pip) == ("foreign-package", None)
    assert "site-packages/models" in diagnosis.fix


def test_an_argument_alone_pins_no_library_that_the_log_never_names():
    keys = sorted(
        {
            span.key
            for one in history.libraries()
            for span in history.matching(one, r":\w+\.__init__\(\w+_\w+")
        }
    )
    main = {modules.distribution(one) for one in lookup.OWNERS}
    for key in random.Random(0).sample(keys, 40):
        line = explain(KEYWORD.format("__init__", key.partition("(")[2])).pip
        assert not line or next(iter(pins(line, None))) in main, key
    assert "accelerate" in explain(KEYWORD.format("__init__", "logging_dir")).pip


def test_data_of_a_newer_datasets_forces_no_major_release_on_the_project():
    diagnosis = explain("ValueError: Feature type 'List' not found. Available feature types: ['Value']")
    assert (diagnosis.blame, diagnosis.pip, diagnosis.command) == ("environment", None, None)


def test_a_models_own_code_rules_out_no_environment():
    frame = "/cache/transformers_modules/net/configuration_net.py __init__ kind = inner['architectures']"
    assert "will not help" not in explain(raised("KeyError: 'architectures'", frame)).fix
