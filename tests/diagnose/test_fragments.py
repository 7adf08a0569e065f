"""Logs that lack their exception: a paste that was cut, or an error that was only printed. They are model-written."""

import pytest

from envbuilder.diagnose import explain
from tests.diagnose.test_reasoning import BUG, raised

JIT = "torch/utils/cpp_extension.py _jit_compile return _import_module_from_library(name)"
OP = "deepspeed/ops/op_builder/builder.py jit_load op_module = load(name=self.name,"


def cut(*frames, top="main()"):
    return raised("", *frames, top=top).rstrip()


CUT = {
    "op-not-built": cut(OP, JIT),
    "extension-never-built": cut(JIT),
    "stale-extension-lock": cut(OP, JIT, "torch/utils/file_baton.py wait time.sleep(self.wait_seconds)"),
    "cut-import": cut("peft/__init__.py <module> from .auto import (", top="import peft"),
    "unsloth-clash": cut("unsloth/models/rl.py patch rows[-2]", top="from unsloth import FastModel"),
    "bad-arguments": cut("transformers/hf_argparser.py parse_dict obj = dtype(**inputs)"),
    "cut-traceback": cut("transformers/trainer.py train return inner_training_loop("),
}


@pytest.mark.parametrize("kind", CUT)
def test_a_cut_traceback_is_judged_by_where_it_had_got_to(kind):
    answer = explain(CUT[kind])
    assert answer.kind == kind
    assert any("frames alone" in note for note in answer.set_aside) == (kind != "cut-traceback")


@pytest.mark.parametrize("kind", CUT)
def test_a_whole_exception_goes_before_a_cut_one(kind):
    assert explain(BUG + CUT[kind]).kind == "program-error"


def test_a_cut_import_gets_no_pin():
    assert explain(CUT["cut-import"]).pip is None


def test_a_cut_import_of_the_programs_own_module_is_not_the_environments():
    log = cut(
        "/job/model.py <module> net = Net()", "torch/nn/init.py normal_ x.normal_()", top="import model"
    )
    assert explain(log).blame == "unknown"


def test_frames_that_the_run_went_on_from_are_no_cut():
    steps = "".join(f"\nstep {n} loss 1.{n}" for n in range(9))
    assert explain(CUT["op-not-built"] + steps).kind == "no-error"


def test_a_cut_message_takes_its_module_from_the_line():
    answer = explain(raised("ModuleNotFoundError: No mod", top="from einops import rearrange"))
    assert answer.pip == "pip install einops"


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("sh: 1: llamafactory-cli: not found", "launcher-missing"),
        ("run.sh: line 4: xtuner: command not found", "launcher-missing"),
        ("run.sh: line 9: --epochs: command not found", "unrecognised-error"),
        ("run.sh: line 2: module: command not found", "unrecognised-error"),
        ("ERROR: the kernels are not installed. Please run `make install` first.", "unsupported-release"),
    ],
)
def test_a_printed_error(line, kind):
    assert explain(line).kind == kind
    assert explain(f"{line}\n{BUG}").kind == "program-error"


def test_a_printed_errors_remedy_is_quoted():
    assert "Please set a bucket size." in explain("ERROR: no bucket fits. Please set a bucket size.").fix


def test_an_op_that_failed_names_the_toolkit_and_compiler_for_its_torch():
    library = "/home/a/.cache/torch_extensions/py311_cu118/cpu_adam/cpu_adam.so"
    fix = explain(f"ImportError: {library}: cannot open shared object file").fix
    assert "CUDA 11.8 toolkit" in fix
    assert "gcc 11 or older" in fix


def test_a_server_on_this_machine_is_no_download():
    refused = "ConnectionError: HTTPConnectionPool(host='{}', port=8000): Max retries exceeded with url: /"
    assert explain(refused.format("localhost")).kind == "local-server"
    assert explain(refused.format("example.org")).kind == "network"


def test_a_pip_that_ignores_a_release_explains_why_none_was_found():
    log = (
        "WARNING: Ignoring version 2.0.6 of omegaconf. Please use pip<24.1 if you need to use this version.\n"
        "ERROR: Could not find a version that satisfies the requirement omegaconf<2.1\n"
    )
    assert explain(log).pip == "pip install 'pip<24.1'"


@pytest.mark.parametrize(
    "opening",
    ["Error in call to target '{}':\nTypeError(\"", "TypeError: Error instantiating '{}' : "],
    ids=["hydra 1.2", "hydra 1.1"],
)
def test_hydra_names_the_class_apart_from_its_error(opening):
    error = "__init__() got an unexpected keyword argument 'tpu_cores'"
    line = explain(opening.format("pytorch_lightning.Trainer") + error).pip
    assert "pytorch-lightning" in line
    assert "<2.0.0" in line


HEALTHY = "step 1 loss 2.1\nstep 2 loss 1.9\nstep 3 loss 1.7\ndone\n"


@pytest.mark.parametrize(
    "notice",
    [
        "/bin/sh: 1: git: not found",
        "No hash: Command 'git rev-parse HEAD' returned non-zero exit status 127.",
        "WARNING: Got unknown args, ignoring them",
        "bf16 is only supported on A100+ GPUs, so fp16 is used",
        "INFO Failed to load NCCL library from libnccl.so.2",
    ],
)
def test_a_notice_of_a_healthy_run_is_no_error(notice):
    assert explain(f"{notice}\n{HEALTHY}").kind == "no-error"


OWN_FAULTS = {
    "its own class, through Hydra": "TypeError: Error instantiating 'src.Trainer' : __init__() got an unexpected keyword argument 'gpus'",  # noqa: E501
    "a script that is no program": raised("OSError: [WinError 193] %1 is not a valid Win32 application"),
    "a call after an import": raised(
        'ValueError: Unknown split "trian"',
        "datasets/load.py load_dataset raise ValueError(",
        top="from datasets import load_dataset; load_dataset(name)",
    ),
    "a script that is not there": raised("RuntimeError: ./prep.sh gave non-zero exit status 127"),
    "a bracket too many": raised("SyntaxError: unmatched ')'", top="return loss, *rest)"),
    "a cut import of two": raised("ModuleNotFoundError: No module named", top="import os, helpers"),
}


@pytest.mark.parametrize("name", OWN_FAULTS)
def test_a_near_miss_is_not_the_environments(name):
    answer = explain(OWN_FAULTS[name])
    assert answer.blame != "environment"
    assert "Write os" not in answer.fix


def test_a_printed_stack_is_no_cut_traceback():
    assert explain(HEALTHY + CUT["cut-traceback"].partition("\n")[2]).kind == "no-error"
