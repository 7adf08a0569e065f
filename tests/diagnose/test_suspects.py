import pytest

from envbuilder.diagnose.suspects import Suspects, suspects

OWNERS = {"peft": "peft", "transformers": "transformers", "yaml": "pyyaml", "trl": "trl"}


def trace(error, *modules):
    frames = [
        f'  File "/env/lib/python3.11/site-packages/{one}/a.py", line 1, in f\n    g()\n' for one in modules
    ]
    return f'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n{"".join(frames)}{error}\n'


def test_the_innermost_frame_of_the_first_error_comes_first():
    log = trace("ImportError: cannot import name 'Cache' from 'transformers'", "trl", "peft")
    log += "\nThe above exception was the direct cause of the following exception:\n\n"
    log += trace("RuntimeError: Failed to import", "trl")
    assert suspects(log, OWNERS) == Suspects(("peft", "trl"), ("transformers",))


def test_a_module_is_traced_to_its_package():
    assert suspects(trace("AttributeError: module 'yaml' has no attribute 'x'"), OWNERS) == Suspects(
        (), ("pyyaml",)
    )


@pytest.mark.parametrize(
    "log",
    [
        trace("NameError: name 'peft' is not defined"),
        trace("ModuleNotFoundError: No module named 'wandb'"),
        trace("FileNotFoundError: [Errno 2] No such file or directory: 'data.yaml'"),
        trace("OSError: [Errno 28] No space left on device", "transformers"),
        trace("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "transformers"),
        trace("requests.exceptions.ConnectionError: Max retries exceeded with url: /gpt2", "transformers"),
        "script:train.py: timed out after 1800 s in f (transformers/a.py:1)\n",
    ],
)
def test_what_no_version_cures_has_no_suspect(log):
    assert suspects(log, OWNERS) is None
