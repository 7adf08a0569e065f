"""A release, told from a traceback's lines, and the pins that follow. The frames are those of real releases."""

# ruff: noqa: E501 (log lines are long)

import ast
import importlib
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from envbuilder.diagnose import ages, explain, listings
from envbuilder.diagnose.entries import Frame, LogEntry
from tests.diagnose.test_cures import KEYWORD, pins
from tests.diagnose.test_logs import PASTES
from tests.diagnose.test_reasoning import SITE, raised

# transformers 4.52
LOOP = "transformers/trainer.py 2342 _inner_training_loop model = self._wrap_model(self.model_wrapped)"
WRAP = "transformers/trainer.py 1990 _wrap_model if self.accelerator.unwrap_model(model, keep_torch_compile=False) is not model:"
BUILD = "transformers/modeling_utils.py {} from_pretrained model = cls(config, *model_args, **model_kwargs)"
BUILD_4_33, BUILD_4_51 = BUILD.format(2959), BUILD.format(4342)
TORCH_2_1 = """torch/__init__.py 1833 __getattr__ raise AttributeError(f"module '{__name__}' has no attribute '{name}'")"""
GRPO_0_25 = "trl/trainer/grpo_trainer.py 95 <module> from vllm.sampling_params import GuidedDecodingParams"
LORA_0_30 = 'diffusers/loaders/lora_pipeline.py 1607 load_lora_weights raise ValueError("PEFT backend is required for this method.")'
SAVE_4_45 = "transformers/trainer.py 3141 _save_checkpoint if isinstance(self.state.stateful_callbacks[cb_name], list):"


def traceback(error, *frames, source=True):
    text = 'Traceback (most recent call last):\n  File "/job/train.py", line 9, in <module>\n    main()\n'
    for frame in frames:
        path, line, function, code = frame.split(" ", 3)
        text += f'  File "{path if path[0] == "/" else f"{SITE}/{path}"}", line {line}, in {function}\n'
        text += f"    {code}\n" * source
    return f"{text}{error}\n"


@pytest.mark.parametrize("paste", sorted(PASTES.keys() - {"progress bars"}))  # those hide the source
def test_a_traceback_tells_the_release_however_it_was_pasted(paste):
    assert explain(PASTES[paste](traceback("KeyError: 1", LOOP, WRAP))).versions["transformers"] == "4.52"


def test_a_frame_without_its_source_is_not_enough():
    assert "transformers" in explain(traceback("KeyError: 1", WRAP)).versions
    assert "transformers" not in explain(traceback("KeyError: 1", WRAP, source=False)).versions


def test_lines_of_two_releases_tell_nothing():
    assert "transformers" not in explain(traceback("KeyError: 1", BUILD_4_33, WRAP)).versions


@pytest.mark.parametrize("line", ["0", "1991", "9" * 5000])
def test_a_line_at_another_number_tells_nothing(line):
    assert "transformers" not in explain(traceback("KeyError: 1", WRAP.replace("1990", line))).versions


def test_make_stays_with_the_torch_of_the_traceback(accepted):
    log = traceback("AttributeError: module 'torch' has no attribute 'get_default_device'", WRAP, TORCH_2_1)
    assert explain(log).versions["torch"] == "2.1"
    assert accepted(explain(log).command).torch.startswith("2.1.")


def test_a_version_that_the_log_states_goes_first():
    assert (
        explain("torch version .... 2.4.1\n" + traceback("KeyError: 1", TORCH_2_1)).versions["torch"]
        == "2.4.1"
    )


@pytest.mark.parametrize(
    ("log", "package", "good", "bad"),
    [
        # The release that the asker's extra names.
        (traceback("ImportError: cannot import name 'GuidedDecodingParams' from 'vllm.sampling_params'", GRPO_0_25), "vllm", "0.10.2", "0.11.2 0.12.0"),
        # A package with no bound comes in the release of the asker's time.
        (traceback("ValueError: PEFT backend is required for this method.", LORA_0_30), "peft", "0.13.2", "0.5.0 0.18.0"),
        # A name that came and went, asked of a release from before it came.
        (traceback(KEYWORD.format("__init__", "use_flash_attention_2"), BUILD_4_33), "transformers", "4.34.1", "4.33.3 4.52.4"),
        (traceback(KEYWORD.format("Net.__init__", "dtype"), BUILD_4_51), "transformers", "4.56.2", "4.51.3"),
        (traceback("KeyError: 'TrainerControl'", "/job/loop.py 6 _inner_training_loop self._save_checkpoint(model, trial)", SAVE_4_45), "transformers", "4.44.2", "4.45.2"),
        (KEYWORD.format("LlamaForCausalLM.__init__", "load_in_4bit"), "transformers", "4.30.2", "4.29.2 5.0.0"),
        # An upgrade keeps the module that the program imports.
        (raised("NameError: name 'x' is not defined", "verl/workers/fsdp_workers.py <module> x()", top="import verl.workers.fsdp_workers"), "verl", "0.7.1", "0.9.1"),
        # The call would fail again just before the argument went.
        (raised(KEYWORD.format("LlamaRotaryEmbedding.forward", "seq_len")), "transformers", "4.37.2", "4.38.2"),
        (raised(KEYWORD.format("SFTTrainer.__init__", "tokenizer")), "trl", "0.12.2", "0.13.0 0.15.2"),
        (raised("AttributeError: 'LlamaRotaryEmbedding' object has no attribute 'cos_cached'"), "transformers", "4.37.2", "4.38.1"),
        (traceback("ImportError: DeepSpeed is not available => install it using `pip3 install deepspeed`", WRAP), "deepspeed", "0.17.2", "0.14.0 0.18.0"),
        (raised("KeyError: 'qwen3'", "transformers/models/auto/configuration_auto.py __getitem__ raise KeyError(key)"), "transformers", "4.51.3", "4.50.3 4.52.1"),
        # An older trainer cannot take the arguments that a newer transformers passes.
        (raised(KEYWORD.format("ORPOTrainer.__init__", "tokenizer")), "transformers", "4.45.2", "4.46.3"),
        (raised(KEYWORD.format("SFTTrainer.__init__", "tokenizer")), "transformers", "4.57.6", "5.0.0"),
        (raised("ModuleNotFoundError: No module named 'pytorch_lightning.utilities.distributed'"), "pytorch-lightning", "1.9.5", "2.0.1"),
        (raised("AttributeError: module 'triton.language' has no attribute 'cast'"), "torch", "2.4.1", "2.3.1"),
        (raised("AttributeError: 'MyConfig' object has no attribute 'mlp_bias'", "transformers/models/llama/modeling_llama.py __init__ bias = config.mlp_bias"), "transformers", "4.40.2", "4.41.0"),
        (raised("AttributeError: 'LlamaConfig' object has no attribute 'attention_dropout'", "transformers/configuration_utils.py __getattribute__ return super().__getattribute__(key)"), "transformers", "4.36.2", "4.35.2"),
        ("AttributeError: 'MyLM' object has no attribute 'all_tied_weights_keys'", "transformers", "4.57.6", "5.0.0"),
        (raised("AttributeError: 'Net' object has no attribute '_extract_past_from_model_output'"), "transformers", "4.48.3", "4.49.0"),
        (raised("AttributeError: 'FreeTypeFont' object has no attribute 'getsize'"), "pillow", "9.5.0", "10.0.0"),
        (raised("ValueError: Tokenizer class GPTNeoXTokenizer does not exist or is not currently imported."), "transformers", "4.30.2", "4.19.4"),
        (raised("ValueError: numpy.ndarray size changed, may indicate binary incompatibility. Expected 88 from C header, got 80"), "numpy", "1.26.4", "1.19.5 2.0.0"),
        (raised("ModuleNotFoundError: No module named 'numpy._core'"), "numpy", "1.26.4", "1.24.4"),
        (raised("AssertionError: MMCV==1.3.9 is used but incompatible. Please install mmcv>=(1, 3, 13, 0), <(1, 7, 0, 0)."), "mmcv-full", "1.6.2", "1.3.9 1.7.0"),
    ],
)  # fmt: skip
def test_the_pin_suits_the_code_around_it(log, package, good, bad, accepted):
    diagnosis = explain(log)
    assert diagnosis.blame == "environment"
    assert list(pins(diagnosis.pip, None)[package].filter([good, *bad.split()])) == [good]
    if diagnosis.command:
        accepted(diagnosis.command)


def test_a_release_that_has_the_argument_is_not_blamed():
    assert explain(traceback(KEYWORD.format("__init__", "use_flash_attention_2"), BUILD_4_51)).pip is None


def test_a_pin_that_the_release_already_meets_is_not_printed():
    assert explain(traceback("KeyError: 'mrope'", WRAP)).pip is None
    assert explain(traceback("KeyError: 'mrope'", BUILD_4_33)).pip is not None


@pytest.mark.parametrize(
    ("python", "first"),
    [("3.12", "Make the environment with Python 3.10"), ("3.10", "Take a release that has a wheel")],
)
def test_a_failed_build_on_a_new_python_names_an_older_one(python, first):
    log = f"Using /e/lib/python{python}/site-packages/pip\nerror: subprocess-exited-with-error\nFailed building wheel for old"
    assert explain(log).fix.startswith(first)


def test_a_package_with_no_later_release_is_not_raised():
    error = "ModuleNotFoundError: No module named 'torchvision.transforms.functional_tensor'"
    diagnosis = explain(raised(error, "pytorchvideo/transforms/augmentations.py <module> import x"))
    assert diagnosis.pip is None
    assert "_functional_tensor" in diagnosis.fix


@pytest.mark.parametrize("seed", range(20))
def test_every_release_can_be_read_back_from_the_woven_lines(seed, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    weave, chance = importlib.import_module("line_history").weave, random.Random(seed)
    files, woven = [[]], []
    for release in range(12):
        lines = list(files[-1]) if chance.random() > 0.1 else []
        for _ in range(chance.randrange(6)):
            start = chance.randint(0, len(lines))
            lines[start : start + chance.randrange(3)] = chance.choices("abcdef.", k=chance.randrange(8))
        files.append(lines)
        woven = weave(woven, lines, release)
    assert [[one.mark for one in woven if one.first <= n < one.end] for n in range(12)] == files[1:]


def calls(node, function="<module>"):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr | ast.Assign | ast.Return) and isinstance(child.value, ast.Call):
            yield child.lineno, function
        scope = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        yield from calls(child, child.name if scope else function)


@pytest.mark.slow
@pytest.mark.parametrize("pin", ["transformers==4.37.2", "transformers==4.56.1", "accelerate==0.34.2", "peft==0.13.2", "trl==0.19.1"])  # fmt: skip
def test_any_two_calls_in_a_real_wheel_leave_its_release(pin, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path, pin], check=True
    )
    (library, version), frames = pin.split("=="), []
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for name in wheel.namelist():
            if listings.has(library, name.partition("/")[2]):
                lines = (text := wheel.read(name).decode()).split("\n")
                frames += [
                    Frame(f"{SITE}/{name}", str(n), f, lines[n - 1].strip())
                    for n, f in calls(ast.parse(text))
                ]
    chance = random.Random(0)
    told = [
        ages.read([LogEntry([""], None, frames=chance.sample(frames, 2))]).get(library) for _ in range(100)
    ]
    assert all(version in [str(one.version) for one in found] for found in told if found)
    assert sum(map(bool, told)) >= 98
