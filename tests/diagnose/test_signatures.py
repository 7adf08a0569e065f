"""The signatures as data, and the commands that they lead to."""

from string import Formatter
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuilder.diagnose import Blame, advice, explain, versions
from envbuilder.diagnose.signatures import TOPICS, WILDCARD, signatures, topics
from envbuilder.matrix import load_matrix

ALL = list(signatures().values())
KNOWN = load_matrix().catalog.known


def test_signatures_are_consistent():
    assert len(ALL) == sum(map(len, topics().values())), "two have one name"
    for signature in ALL:
        assert signature.blame in get_args(Blame), signature.kind
        assert signature.role in ("cause", "fatal", "echo", "wrapper", "harmless"), signature.kind
        assert bool(signature.fix) != (signature.role == "harmless"), signature.kind
        assert {*signature.because, *signature.hides} <= {*signatures(), *TOPICS}, signature.kind
        assert set(signature.change) <= set(KNOWN), signature.kind
        needed = {name for _, name, _, _ in Formatter().parse(signature.cause + signature.fix) if name}
        for phrase in signature.match:
            caught = {part[1:-1] for part in WILDCARD.findall(phrase)}
            assert needed - {"stage", "suspects", "python", "binary", "owner", "provider"} <= caught, phrase


def test_no_phrase_is_hidden_by_another_signature(accepted):
    for signature in ALL:
        if signature.inside or signature.through or signature.raised_in:
            continue
        for phrase in signature.match:
            diagnosis = explain(f"started\n{WILDCARD.sub('12', phrase)} \nended", suggest=False)
            assert diagnosis.kind == ("no-error" if signature.role == "harmless" else signature.kind), phrase
            assert diagnosis.command is None
        if signature.add:
            accepted(explain(WILDCARD.sub("12", signature.match[0])).command)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "torch version .................... 2.1.2+cu118\ndeepspeed info ................... 0.13.4, unknown\n"
            "torch cuda version ............... 11.8\nnvcc version ..................... 12.1\n",
            {"torch": "2.1.2", "torch_cuda": "11.8", "cuda": "12.1", "deepspeed": "0.13.4"},
        ),
        (
            "- Python version: 3.10.12\n- PyTorch version: 2.5.1+cu124 (GPU)\n- DeepSpeed version: 0.16.0",
            {"torch": "2.5.1", "torch_cuda": "12.4", "python": "3.10", "deepspeed": "0.16.0"},
        ),
        (
            "bitsandbytes==0.45.0\npytorch-lightning==2.1.0\ntorch==2.6.0\ntorchvision==0.21.0\ntriton==3.2.0",
            {"torch": "2.6.0", "triton": "3.2.0", "bitsandbytes": "0.45.0"},
        ),
        # nvidia-smi's CUDA is the driver's, not a toolkit.
        (
            "| NVIDIA-SMI 535.104.05  Driver Version: 535.104.05  CUDA Version: 12.2 |",
            {"driver": "535.104.05"},
        ),
        ("please install triton==1.0.0. You need torch>=1.10. xformers requires torch==2.3.0", {}),
    ],
)
def test_versions_are_read(text, shown):
    assert versions.shown(text) == shown


def test_versions_go_through_the_rules_without_taking_the_blame():
    diagnosis = explain("torch==2.4.1\ndeepspeed==0.14.0\nSegmentation fault (core dumped)\n")
    assert diagnosis.blame == "unknown"
    assert any("DeepSpeed 0.14.0" in problem for problem in diagnosis.problems)
    assert explain("torch==2.4.1\ndeepspeed==0.15.4\nKilled\n").problems == ()


@pytest.mark.parametrize(
    ("shown", "change", "kept"),
    [
        (
            {"torch": "2.4.1", "torch_cuda": "12.1", "cuda": "11.8"},
            ["cuda"],
            {"torch": "2.4.1", "cuda": "12.1"},
        ),
        (
            {"torch": "2.4.1", "python": "3.10", "deepspeed": "0.14.0"},
            [],
            {"torch": "2.4.1", "python": "3.10"},
        ),
        (
            {"torch": "2.5.1", "python": "3.11", "gpu": "12.0"},
            ["torch"],
            {"python": "3.11", "gpus": ("12.0",)},
        ),
    ],
)
def test_the_command_stays_near(shown, change, kept, accepted):
    stack = accepted(advice.make_command(shown, change, (), {}))
    assert {field: getattr(stack, field) for field in kept} == kept


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    shown=st.fixed_dictionaries(
        {},
        optional={
            **{
                field: st.sampled_from([*known, "1.13", "99.0"])
                for field, known in KNOWN.items()
                if field != "gcc"
            },
            "gpu": st.sampled_from(["3.7", "6.1", "7.0", "8.6", "9.0", "12.0", "19.9"]),
            "driver": st.sampled_from(["418.87", "470.57.02", "535.104.05", "580.65"]),
        },
    ),
    change=st.sets(st.sampled_from(["torch", "cuda", "deepspeed"])),
)
def test_check_accepts_every_command(shown, change, accepted):
    accepted(advice.make_command(shown, change, ["transformers"], {}))
    assert not any("{" in problem for problem in advice.problems(shown))
