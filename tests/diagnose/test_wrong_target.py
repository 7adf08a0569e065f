"""A pin must not go to another package, or another Python, than the one that failed. The logs are model-written."""

# ruff: noqa: E501 (log lines are long)

import builtins
import types

import pytest
from packaging.requirements import Requirement

from envbuilder.diagnose import explain, history, needs
from tests.diagnose.test_cures import pins, unconstrained
from tests.diagnose.test_reasoning import raised
from tests.diagnose.test_side_effects import LAZY, NO_MODULE, NO_NAME

ENDED = "E0101 failed (exitcode: 1) local_rank: 0 (pid: 7) of binary: {}\n"
NO_DATASETS = raised(NO_MODULE.format("datasets"))
AGREED = "ERROR: Cannot install tool==1.0 and tool==1.1 because these package versions have conflicting dependencies.\nThe conflict is caused by:\n tool 1.1 depends on llvmlite<0.39.0 and >=0.38.0\n tool 1.0 depends on llvmlite<0.39.0 and >=0.38.0\n"

WITHOUT_A_LINE = {
    # log, kind, words of the fix
    "conda's base": (f"(tune) me@node:~$ sh run.sh\n{NO_DATASETS}{ENDED.format('/opt/miniconda3/bin/python')}", "stray-launcher", "first on PATH"),
    "its own clone": (raised(NO_MODULE.format("axolotl"), "/job/axolotl/src/axolotl/cli.py <module> import axolotl", top=""), "project-not-installed", "put /job/axolotl/src on PYTHONPATH"),
    "Python 2's words": ("ImportError: No module named pytorch_lightning.cli", "python-2", "python3"),
    "Python 2's folder": (raised("SyntaxError: invalid syntax", "/usr/lib/python2.7/site-packages/tool/a.py <module> f(*a, *b)"), "python-2", "python3"),
    "a name that a paste cut": (raised("ImportError: This needs Accelerate: `pip install accel", "transformers/a.py load raise ImportError("), "version-requirement", "Install"),
    "a name in every library": (raised("NameError: name 'logger' is not defined", "tool/a.py load logger.warning("), "undefined-name", "Raise it"),
    "a name in the settings": ("tool.InstantiationError: Error loading 'torchtune.utils.metric_logging.A':\nNo module named 'torchtune.utils.metric_logging'", "removed-api", "Write torchtune.training.metric_logging"),
    "triton on Windows": (raised(NO_MODULE.format("triton")) + "C:\\job>", "missing-package", "triton-windows"),
    "the range that was refused": (AGREED, "unsolvable-requirements", "an older Python"),
    "a split requirement": ("ERROR: Could not find a version that satisfies the requirement 1.2.0 (from versions: none)", "unsolvable-requirements", "one quoted word"),
    "a submodule": (raised("AttributeError: module 'importlib' has no attribute 'util'"), "submodule-not-imported", "import importlib.util"),
    "a part of the project": ("ModuleNotFoundError: No module named 'tool.data.loader'", "own-module", "PYTHONPATH"),
    "a plain word of a model's": ("AttributeError: 'GemmaModel' object has no attribute 'model'", "likely-its-own-class", "which object"),
    "a name that only a stub imports": (raised(NO_NAME.format("TorchDispatchMode", "torch._C")), "removed-api", "torch"),
    "a patch for another transformers": ("TypeError: lce_forward() got an unexpected keyword argument 'return_dict'", "known-clash", "Turn off"),
    "dash's words": ("/bin/sh: 1: torchrun: not found", "launcher-missing", "torch.distributed.run"),
    "no Slurm": ("bash: srun: command not found", "slurm-missing", "Slurm"),
    "a build that left nothing": (raised("ImportError: /job/build/k.so: cannot open shared object file: No such file or directory", "torch/utils/cpp_extension.py _import_module_from_library load(spec)"), "extension-never-built", "Delete the build folder"),
    "a name of Python 3.11": (raised("ImportError: cannot import name 'Unpack' from 'typing' (/usr/lib/python3.9/typing.py)"), "python-version", "Use Python 3.11"),
}  # fmt: skip


@pytest.mark.parametrize(("log", "kind", "words"), WITHOUT_A_LINE.values(), ids=WITHOUT_A_LINE)
def test_no_line_is_given_that_would_miss(log, kind, words):
    answer = explain(log)
    assert (answer.kind, answer.pip) == (kind, None)
    assert words in answer.fix


def test_an_environment_s_own_launcher_keeps_its_line():
    log = f"(tune) me@node:~$ sh run.sh\n{NO_DATASETS}{ENDED.format('/opt/miniconda3/envs/tune/bin/python')}"
    assert unconstrained(explain(log).pip) == "pip install datasets"


def test_no_value_of_python_s_own_is_taken_for_a_library_s_class():
    names = "|".join(name for name in (*dir(builtins), *dir(types)) if name.isalpha())
    spans = [
        one for library in history.libraries() for one in history.matching(library, rf":(?:{names})\.\w+")
    ]
    assert ":NoneType.dtype" in [span.key for span in spans]
    for owner, attribute in {tuple(span.key[1:].split(".")) for span in spans}:
        answer = explain(raised(f"AttributeError: '{owner}' object has no attribute '{attribute}'"))
        assert answer.blame == "code", (owner, attribute)


LINES = {
    # log, and each package of the line with a release that it allows
    "a raised hub leaves transformers": (raised(NO_NAME.format("HF_HOME", "huggingface_hub.constants")), {"huggingface-hub": "0.20.3"}),
    "an old librosa takes its numba": (raised("AttributeError: module 'librosa' has no attribute 'output'").replace("3.11", "3.7"), {"librosa": "0.7.2", "numba": "0.48.0"}),
    "an old DPOTrainer takes its transformers": ("AttributeError: 'TrainingArguments' object has no attribute 'model_init_kwargs'", {"trl": "0.8.6", "transformers": "4.45.2"}),
    "a module that a paste cut": (raised("ImportError: cannot import name 'get_num_classes' from 'torchmetrics.", top="from torchmetrics.utilities.data import get_num_classes"), {"torchmetrics": "0.7.3"}),
    "a class that chooses its subclass": ("TypeError: Accuracy.__new__() missing 1 required positional argument: 'task'", {"torchmetrics": "0.10.3"}),
    "an optional package taken for installed": (LAZY.format("trl.trainer.grpo_trainer", "No module named 'mergekit'"), {"transformers": "4.57.1"}),
    "a caught call": ("ERROR - Training failed: MyTrainer.training_step() takes 3 positional arguments but 4 were given", {"transformers": "4.45.2"}),
    "a model's newer method": ("AttributeError: 'MyForCausalLM' object has no attribute 'enable_input_require_grads'", {"transformers": "4.27.4", "huggingface-hub": "0.20.3"}),
    "a caught error": ("a got exception in load: module 'datasets' has no attribute 'load_metric'", {"datasets": "2.21.0"}),
}  # fmt: skip


@pytest.mark.parametrize(("log", "wanted"), LINES.values(), ids=LINES)
def test_the_line_names_these_packages_and_no_others(log, wanted):
    given = pins(explain(log).pip, None)
    assert given.keys() == wanted.keys()
    assert all(release in given[name] for name, release in wanted.items())


NEAR_MISSES = {
    "a script named for a package": (raised(NO_MODULE.format("wandb"), "/job/src/wandb/sweep.py <module> import wandb"), "missing-package"),
    "a user's launcher": (NO_DATASETS + ENDED.format("/usr/bin/python3") + "/home/me/.local/bin/torchrun", "missing-package"),
    "the program's own words": (raised("ImportError: No module named wandb.sdk", top="raise ImportError(text)"), "unknown-import"),
    "a namespace package": (raised(NO_MODULE.format("azure.common")), "unknown-import"),
    "a slip beside apex": (raised("AttributeError: module 'apex' has no attribute 'optimizer'. Did you mean: 'optimizers'?"), "misspelt-name"),
    "an error that was ignored": ("Ignoring exception: module 'datasets' has no attribute 'load_metric'\nDone", "no-error"),
    "a key of the data's": (raised("KeyError: \"Key 'labels' not in 'batch'\""), "program-error"),
}  # fmt: skip


@pytest.mark.parametrize(("log", "kind"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_only_looks_like_those_keeps_its_kind(log, kind):
    assert explain(log).kind == kind


def test_a_class_that_torch_does_not_have_moves_no_torch():
    error = "TypeError: __init__() got an unexpected keyword argument 'batch_first'"
    answer = explain(raised(error, top="tagger = Tagger(9, batch_first=True)").replace("3.11", "3.8"))
    assert (answer.blame, answer.pip) == ("code", None)


def test_a_name_of_every_torchs_triton_does_not_lower_torch():
    assert (
        explain("AttributeError: module 'triton.language' has no attribute 'constexpr'").pip
        == "pip install torch"
    )


def test_a_name_of_every_torch_for_this_python_lowers_no_library():
    log = raised(
        "AttributeError: module 'torch' has no attribute 'fx'", "transformers/a.py <module> @torch.fx.wrap"
    )
    assert "transformers<" not in explain(log).fix


@pytest.mark.parametrize("library", ["xformers", "torchao", "bitsandbytes"])
def test_a_package_that_follows_torch_never_replaces_it(library):
    gone = [span for span in history.matching(library, rf"{library}\.\w+\.\w+") if span.gone]
    files = [span.key.replace(".", "/") for span in gone[:: len(gone) // 8]]
    for file in files:
        kernel = "triton/runtime/jit.py __init__ src.start()"
        line = explain(
            raised(
                "AttributeError: 'NoneType' object has no attribute 'start'",
                f"{file}.py make jit(fn)",
                kernel,
            )
        ).pip
        pin = Requirement(f"{library}{pins(line, None)[library]}")
        assert "torch==" in line or not needs.torch_floor(pin, "3.11"), file


def test_a_model_of_diffusers_does_not_move_transformers():
    error = "AttributeError: 'FlowModel' object has no attribute '_set_gradient_checkpointing'"
    frames = (
        "diffusers/models/modeling_utils.py enable self._set_gradient_checkpointing()",
        "diffusers/models/modeling_utils.py __getattr__ return super().__getattr__(name)",
    )
    assert "transformers" not in (explain(raised(error, *frames)).pip or "")


def test_an_argument_that_is_left_over_for_a_model_is_not_another_classs():
    frame = "transformers/modeling_utils.py from_pretrained model = cls(config, *model_args, **model_kwargs)"
    answer = explain(raised("TypeError: __init__() got an unexpected keyword argument 'peft_config'", frame))
    assert (answer.kind, answer.pip) == ("unknown-model-argument", None)


def test_torch_offers_a_name_that_it_takes_from_math():
    assert history.find("torch", "torch.inf").since
    assert "_numpy" not in explain("AttributeError: module 'torch' has no attribute 'inf'").fix
