import pytest

from envbuilder.matrix import Extras, Gpu, Hardware, Request, load_matrix, satisfies, serves
from envbuilder.support.errors import BadInput, Refused

NOWHERE = Hardware()
FROM_PYPI = "torch2.4.1-cu121-cuda12.4-py3.11"
FROM_INDEX = "torch2.4.1-cu124-cuda12.4-py3.11"


def machine(capability, driver=None):
    return Hardware(gpus=(Gpu(name="GPU", capability=capability),), driver=driver)


def never(_):
    raise AssertionError("the index was probed needlessly")


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"torch": "2.6"}, "torch2.6.0-cu124-cuda12.4-py3.11"),
        ({"torch": "2.1"}, "torch2.1.2-cu121-cuda12.1-py3.11"),
        ({"torch": "2.10"}, "torch2.10.0-cu128-cuda12.8-py3.12"),
        ({"torch": "2.4.0"}, "torch2.4.0-cu121-cuda12.1-py3.11"),
        ({"torch": ">=2.3,<2.6"}, "torch2.5.1-cu124-cuda12.4-py3.11"),
        ({"torch": "2.4.1+cu124"}, FROM_INDEX),
        ({"cuda": "12.8"}, "torch2.10.0-cu128-cuda12.8-py3.12"),
        ({"gpus": ["v100"]}, "torch2.10.0-cu128-cuda12.8-py3.12"),
        ({"gpus": ["RTX 5090"], "driver": "570"}, "torch2.10.0-cu128-cuda12.8-py3.12"),
        ({"torch": "2.4", "cuda": "12.4.1", "torch_source": "pypi"}, FROM_PYPI),
        ({"torch": "2.4", "cuda": "cu124", "torch_source": "pytorch"}, FROM_INDEX),
        ({"torch": "2.4", "cuda": "12.6"}, "torch2.4.1-cu121-cuda12.6-py3.11"),
        (
            {"torch": "2.8", "cuda": "12.8", "torch_source": "pytorch"},
            "torch2.8.0-cu128-cuda12.8-py3.11-ds0.17.5-pytorch",
        ),
        ({"torch": "2.4.1+cu121", "cuda": "12.4", "deepspeed": "0.16"}, f"{FROM_PYPI}-ds0.16.9"),
        ({"torch": "2.6", "python": ">=3.13.1"}, "torch2.6.0-cu124-cuda12.4-py3.13"),
        ({"extras": Extras(wheels=("torchvision==0.19.1",))}, "torch2.4.1-cu121-cuda12.1-py3.11"),
    ],
)
def test_partial_requests(matrix, asked, expected):
    assert matrix.select(Request(**asked), NOWHERE, pytorch_index_reachable=never).id == expected


def test_nothing_gives_the_newest_row_that_the_host_runs(matrix):
    assert matrix.select(Request(), NOWHERE).torch == matrix.catalog.known["torch"][0]
    assert matrix.select(Request(), machine("9.0", "535.104.05")).torch == "2.10.0"
    assert matrix.select(Request(), machine("6.1", "550.54.15")).torch == "2.7.1"


def test_the_index_is_the_first_choice_only_while_it_can_be_reached(matrix):
    request = Request(torch="2.4", cuda="12.4")
    assert matrix.select(request, NOWHERE).id == FROM_INDEX
    assert matrix.select(request, NOWHERE, pytorch_index_reachable=lambda _: False).id == FROM_PYPI
    assert matrix.check(request, NOWHERE).fallback.id == FROM_PYPI
    assert matrix.select(Request(id=FROM_INDEX), NOWHERE, pytorch_index_reachable=never).id == FROM_INDEX


def test_targets(matrix):
    def targets(hardware, **asked):
        return matrix.select(Request(torch="2.4", **asked), hardware).gpus

    assert targets(NOWHERE) == targets(machine("8.9")) == ("8.0", "9.0")
    assert targets(machine("7.5")) == ("7.5", "8.0", "9.0")
    assert targets(machine("12.0", "470.1"), gpus=["h100,t4", "sm_90"]) == ("7.5", "9.0")
    assert matrix.select(Request(torch="2.8"), NOWHERE).gpus == ("8.0", "9.0", "10.0", "12.0")


def test_mixing_old_and_new_targets_warns_of_bf16(matrix):
    def warnings(**asked):
        return {warning.rule for warning in matrix.check(Request(**asked), NOWHERE).warnings}

    assert "deepspeed-bf16" in warnings(torch="2.4", gpus=["t4,a100"])
    assert "deepspeed-bf16" not in warnings(torch="2.4", gpus=["t4"]) | warnings(
        torch="2.16", gpus=["t4,a100"]
    )


REFUSALS = {
    "torch-python": {"torch": "2.4", "python": "3.13"},
    "torch-build": {"torch": "2.4.1+cu128"},
    "torch-source": {"torch": "2.4.1+cu124", "torch_source": "pypi"},
    "torch-toolkit": {"torch": "2.8", "cuda": "13.0"},
    "torch-triton": {"torch": "2.4", "triton": "3.2"},
    "torch-gpu": {"torch": "2.16", "gpus": ["v100"]},
    "torch-numpy": {"torch": "2.2", "extras": Extras(wheels=("numpy>=2",))},
    "torch-setuptools": {"torch": "2.1", "extras": Extras(constraints=("setuptools==75.1",))},
    "torch-companion": {"torch": "2.4", "extras": Extras(wheels=("torchvision>=0.21",))},
    "toolkit-nvcc": {"torch": "2.0", "cuda": "11.8"},
    "toolkit-gpu": {"torch": "2.10", "cuda": "12.8", "gpus": ["b300"]},
    "cuda-driver": {"torch": "2.16", "driver": "570"},
    "gpu-driver": {"gpus": ["5090"], "driver": "550"},
    "deepspeed-cuda-mismatch": {"torch": "2.4", "cuda": "12.8", "deepspeed": "0.15.4"},
    "deepspeed-torch-elastic": {"torch": "2.4", "deepspeed": "0.14.0"},
    "deepspeed-cxx20": {"torch": "2.16", "deepspeed": "0.18.9"},
    "deepspeed-async-io": {"torch": "2.1", "deepspeed": "0.10.3"},
    "deepspeed-torch-import": {"torch": "2.4", "deepspeed": "0.17.5"},
    "deepspeed-zero-hook": {"torch": "2.3", "deepspeed": "0.18.4"},
    "deepspeed-python": {"python": "3.14", "deepspeed": "0.18.5"},
    "deepspeed-gpu": {"torch": "2.8", "deepspeed": "0.16.3", "gpus": ["b200"]},
    "deepspeed-numpy": {"torch": "2.3", "deepspeed": "0.14.0", "extras": Extras(wheels=("numpy==2.0.2",))},
    "deepspeed-pydantic": {"deepspeed": "0.16", "extras": Extras(wheels=("pydantic<2",))},
    "bitsandbytes-cuda": {"torch": "2.16", "bitsandbytes": "0.49.2"},
    "bitsandbytes-torch": {"torch": "2.4", "bitsandbytes": "0.51"},
    "bitsandbytes-python": {"python": "3.9", "bitsandbytes": "0.49"},
    "bitsandbytes-triton": {"torch": "2.6", "bitsandbytes": "0.44.1"},
    "bitsandbytes-gpu": {"torch": "2.8", "cuda": "12.8", "bitsandbytes": "0.46", "gpus": ["v100"]},
    "triton-python": {"torch": "2.5", "python": "3.13"},
    "triton-gpu": {"torch": "2.8", "gpus": ["b300"]},
    "triton-driver": {"torch": "2.13", "cuda": "12.6", "driver": "470"},
}


@pytest.mark.parametrize("rule", REFUSALS)
def test_each_rule_refuses_with_a_reason(matrix, rule):
    request = Request(**REFUSALS[rule])
    verdict = matrix.check(request, NOWHERE)
    problem = next(problem for problem in verdict.problems if problem.rule == rule)
    assert not verdict.ok
    assert not set(problem.message) & set("{}?")
    with pytest.raises(Refused) as refusal:
        matrix.select(request, NOWHERE)
    assert all(problem.message in refusal.value.message for problem in verdict.problems)
    assert (verdict.command or "No stack") in refusal.value.hint


@pytest.mark.parametrize(
    ("asked", "nearest"),
    [
        ({"torch": "2.0"}, "torch2.1.2-cu121-cuda12.1-py3.11"),
        ({"torch": "2.4", "cuda": "11.8"}, "torch2.4.1-cu121-cuda12.1-py3.11"),
        ({"cuda": "12.3"}, "torch2.6.0-cu124-cuda12.4-py3.11"),
        ({"torch": "2.4", "python": "3.13"}, "torch2.4.1-cu121-cuda12.1-py3.12"),
        ({"torch": "2.4", "gpus": ["b200"]}, "torch2.8.0-cu128-cuda12.8-py3.11-ds0.17.5"),
        ({"torch": "2.4.1+cu124", "cuda": "12.4", "torch_source": "pypi"}, FROM_PYPI),
        ({"torch": "2.16", "deepspeed": "0.15.4"}, "torch2.16.0-cu132-cuda13.2-py3.12"),
    ],
)
def test_the_nearest_gives_up_least(matrix, asked, nearest):
    assert matrix.check(Request(**asked), NOWHERE).nearest.id == nearest


def test_nothing_is_offered_when_the_driver_is_too_old_for_everything(matrix):
    verdict = matrix.check(Request(), machine("8.0", "470.82.01"))
    assert (verdict.ok, verdict.nearest, verdict.command) == (False, None, None)


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"torch": "2.40"}, "2.4.1, 2.5.0"),
        ({"cuda": "12.7"}, "12.6, 12.8"),
        ({"python": "three"}, "not a version"),
        ({"torch": ""}, "not a version"),
        ({"torch": "2.4.1+cpu"}, "not a CUDA build"),
        ({"id": "../../etc"}, "Unknown id"),
        ({"gpus": ["RTX 6000"]}, "RTX 6000 Ada"),
        ({"gpus": ["9.9"]}, "Known"),
        ({"driver": "12.4"}, "not its CUDA version"),
    ],
)
def test_bad_input(matrix, asked, said):
    with pytest.raises(BadInput) as error:
        matrix.select(Request(**asked), NOWHERE)
    assert said in f"{error.value.message} {error.value.hint}"


def test_an_id_and_a_flag_must_agree(matrix):
    assert matrix.select(Request(id=FROM_PYPI, torch="2.4"), NOWHERE).id == FROM_PYPI
    with pytest.raises(Refused, match=r"torch 2\.4\.1, not 2\.6"):
        matrix.select(Request(id=FROM_PYPI, torch="2.6"), NOWHERE)


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        ("9.0", ["h100", "NVIDIA H100 80GB HBM3", "sm_90", "sm90a", "90", "9.0+PTX"]),
        ("8.0", ["NVIDIA A100-SXM4-80GB"]),
        ("7.0", ["Tesla V100-PCIE-32GB"]),
        ("7.5", ["Quadro RTX 6000", "GeForce RTX 2080 Ti", "2080ti"]),
        ("8.6", ["RTX A6000", "a6000", "A10G"]),
        ("8.9", ["NVIDIA RTX 6000 Ada Generation", "rtx4090", "L40S"]),
        ("12.0", ["NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"]),
    ],
)
def test_gpu_names(capability, names):
    assert {load_matrix().parse_gpu(name).capability for name in names} == {capability}


def test_an_existing_stack(matrix):
    stack = matrix.stack(FROM_PYPI)
    assert serves(stack.gpus, "8.9")
    assert not serves(["8.6"], "8.0")
    assert satisfies(
        stack, Request(torch="2.4", cuda="cu124", gpus=("l4",), torch_source="pypi", id=FROM_PYPI)
    )
    for other in (
        {"torch": "2.4.1+cu124"},
        {"gpus": ["t4"]},
        {"id": FROM_INDEX},
        {"torch_source": "pytorch"},
    ):
        assert not satisfies(stack, Request(**other))
    assert matrix.problems(stack, machine("8.6", "535.54.03")) == ()
    assert [problem.rule for problem in matrix.problems(stack, machine("7.5"))] == ["gpu-targets"]
    assert [problem.rule for problem in matrix.problems(stack, Hardware(glibc="2.17"))] == ["glibc"]
    assert matrix.select(Request(id=FROM_PYPI), Hardware(glibc="2.17")) == stack


def test_specs(matrix):
    old, new = (matrix.specs(matrix.select(Request(torch=torch), NOWHERE)) for torch in ("2.1", "2.16"))
    assert {"setuptools<70", "cuda-version=12.1", "python=3.11", "sysroot_linux-64=2.28"} <= set(old.conda)
    assert {"numpy<2", "torchvision==0.16.2"} <= set(old.constraints)
    assert "cuda-toolkit[curand]" in set(new.wheels) - set(old.wheels)
    assert "ninja" in set(old.wheels) - set(old.conda)


@pytest.mark.parametrize(
    ("asked", "deepspeed"),
    [
        ({"torch": "2.7"}, "0.17.5"),
        ({"torch": "2.8", "python": "3.12"}, "0.17.5"),
        ({"torch": "2.8", "deepspeed": "0.17"}, "0.17.5"),
        ({"torch": "2.8", "deepspeed": ">=0.17.6"}, "0.18.9"),
        ({"torch": "2.8", "deepspeed": "0.17.6"}, "0.17.6"),
        ({"id": "torch2.8.0-cu128-cuda12.8-py3.11"}, "0.17.6"),
    ],
)
def test_a_deepspeed_that_loses_gradients_is_never_chosen_unasked(matrix, asked, deepspeed):
    verdict = matrix.check(Request(**asked), NOWHERE)
    assert verdict.stack.deepspeed == deepspeed
    warned = "deepspeed-accumulation" in {warning.rule for warning in verdict.warnings}
    assert warned == (deepspeed == "0.17.6")
