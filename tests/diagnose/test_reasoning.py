"""Which error is the cause, and whose it is, where no one signature settles it."""

# ruff: noqa: E501 (log lines are long)

import subprocess
import sys

import pytest

from envbuilder.diagnose import explain

SITE = "/opt/env/lib/python3.11/site-packages"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
DIRECT = "\nThe above exception was the direct cause of the following exception:\n\n"
STEPS = "".join(f"step {step} loss {3 - step / 10:.2f}\n" for step in range(1, 6))
LAUNCHER = "[2025-01-01 10:00:00,000] [ERROR] [launch.py:321:sigkill_handler] ['python'] exits with return code = {}\n"


def raised(error, *frames, top="main()"):
    """A traceback. Frames are `path function source`; a path is in site-packages unless it is absolute."""
    text = "Traceback (most recent call last):\n"
    for frame in ([f"/job/train.py <module> {top}"] if top else []) + list(frames):
        path, function, source = frame.split(" ", 2)
        text += (
            f'  File "{path if path[0] == "/" else f"{SITE}/{path}"}", line 17, in {function}\n    {source}\n'
        )
    return f"{text}{error}\n"


BUG = raised("KeyError: 'labels'", "/job/data.py collate return row['labels']")
PEER = raised(
    "RuntimeError: Connection closed by peer [10.0.0.2]:4410",
    "torch/distributed/distributed_c10d.py barrier work.wait()",
)
TIMEOUT = "[E ProcessGroupNCCL.cpp:475] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9) ran for 600012 milliseconds\n"
BNB = (
    "Could not load bitsandbytes native library: libcudart.so.11.0: cannot open shared object file\n"
    + raised(
        "OSError: libcudart.so.11.0: cannot open shared object file: No such file or directory",
        "bitsandbytes/cextension.py <module> lib = get_native_library()",
        "/usr/lib/python3.11/ctypes/__init__.py __init__ self._handle = _dlopen(self._name, mode)",
        top=None,
    )
)
OP_FAILED = raised(
    "RuntimeError: Error building extension 'quantizer'", "deepspeed/ops/op_builder/builder.py jit_load load("
)
NOTEBOOK = f"""\
---------------------------------------------------------------------------
AttributeError                            Traceback (most recent call last)
Cell In[4], line 2
      1 try:
----> 2     import peft
      3 except ImportError:

File {SITE}/peft/__init__.py:22, in <module>
     20 assert home, "CUDA_HOME does not exist"
---> 22 torch.amp.custom_bwd

AttributeError: module 'torch.amp' has no attribute 'custom_bwd'
"""
RICH = """\
╭──────────── Traceback (most recent call last) ────────────╮
│ /job/train.py:9 in <module>                               │
│ ❱  9 main()                                               │
│ /opt/env/lib/python3.11/site-packages/transformers/traini │
│ ng_args.py:1300 in __post_init__                          │
│   1299 │   │   if self.load_best_model_at_end:            │
│ ❱ 1300 │   │   │   raise ValueError(                      │
╰───────────────────────────────────────────────────────────╯
ValueError: the save and eval strategy must match
"""

CASES = {
    "option left out": (raised("TypeError: expected str, bytes or os.PathLike object, not NoneType", "/usr/lib/python3.11/posixpath.py join a = os.fspath(a)", top='out = os.path.join(args.output_dir, "logs")'), "config option-not-given", "NoneType"),
    "another value may be None": (raised("TypeError: expected str, bytes or os.PathLike object, not NoneType", top="out = os.path.join(args.output_dir, name)"), "code program-error", "NoneType"),
    "says that it is absent": (raised("ValueError: xformers is not available. Make sure it is installed", "/job/a.py f raise ValueError("), "environment missing-package", "xformers"),
    "something else is absent": (raised("ValueError: split is not available in datasets", "/job/a.py f raise ValueError("), "code program-error", "split"),
    "a private method is patched": (raised("TypeError: _set_port() takes 3 positional arguments but 4 were given", "torch/distributed/elastic/api.py meet self._set_port("), "environment patched-function", "_set_port"),
    "a library's extension": (raised("ModuleNotFoundError: No module named 'flash_attn_2_cuda'", "flash_attn/a.py <module> import flash_attn_2_cuda"), "environment extension-missing", "flash_attn_2_cuda"),
    "a package named after another": (raised("ModuleNotFoundError: No module named 'oyaml'"), "environment missing-module", "oyaml"),
    "two clones": (raised("ValueError: Some specified arguments are not used by the HfArgumentParser: ['--scale', '2']", "/a/fork/llava/train/mem.py <module> train()", "/a/LLaVA/llava/train/train.py train parse()", top=None), "environment other-clone", "--scale"),
    "two parts of one clone": (raised("ValueError: Some specified arguments are not used by the HfArgumentParser: ['--scale', '2']", "/a/examples/llava/train/mem.py <module> train()", "/a/src/llava/train/train.py train parse()", top=None), "config bad-arguments", "--scale"),
    "a name from another clone": (raised("ImportError: cannot import name 'check' from 'mytool.misc' (/old/My-Tool/src/mytool/misc.py)", "/new/My-Tool/scripts/a.py <module> import x", top=None), "environment other-clone", "check"),
    "Windows names no program": (raised("FileNotFoundError: [WinError 2] The system cannot find the file specified", "/usr/lib/python3.11/subprocess.py _execute_child hp = create()"), "environment unnamed-program", "WinError 2"),
    # Whose frame raised it
    "own frame": (BUG, "code program-error", "KeyError: 'labels'"),
    "own class": (raised("__main__.Mismatch", "/job/a.py f raise Mismatch"), "code program-error", "Mismatch"),
    "own words": (
        raised("ValueError: the sample number seventeen of the second shard of the evaluation data says Ninja is required to load C++ extensions", "/job/a.py f raise ValueError(text)"),
        "code program-error",
        "sample number",
    ),
    "torch refuses": (raised("RuntimeError: step must be nonzero", "torch/nn/functional.py unfold return unfold(x)"), "code rejected-input", "nonzero"),
    "trainer checks": (raised("ValueError: warmup_ratio must lie in range", "transformers/training_args.py __post_init__ raise ValueError("), "config rejected-settings", "warmup_ratio"),
    "deep inside": (raised("AttributeError: 'NoneType' object has no attribute 'numel'", "deepspeed/runtime/zero/stage3.py step n = grad.numel()"), "unknown library-error", "numel"),
    "keyword passed on": (raised("TypeError: Net.forward() got an unexpected keyword argument 'labels'", "transformers/trainer.py compute_loss model(**inputs)"), "code rejected-input", "labels"),
    "keyword between packages": (raised("TypeError: Accelerator.unwrap() got an unexpected keyword argument 'keep'", "transformers/trainer.py train self.accelerator.unwrap(model, keep=False)"), "environment package-clash", "keep"),
    "known package": (raised("ModuleNotFoundError: No module named 'sklearn'", top="import sklearn"), "environment missing-package", "sklearn"),
    "own package": (raised("ModuleNotFoundError: No module named 'utils'", top="import utils"), "code own-module", "utils"),
    "unheard-of package": (raised("ModuleNotFoundError: No module named 'llava'", top="import llava"), "environment missing-module", "llava"),
    "either": (raised("ModuleNotFoundError: No module named 'plot_utils'", top="import plot_utils"), "unknown unknown-import", "plot_utils"),
    "misspelt package": (raised("ModuleNotFoundError: No module named 'tranformers'"), "code misspelt-name", "tranformers"),
    "swapped letters": (raised("ModuleNotFoundError: No module named 'tocrh'"), "code misspelt-name", "tocrh"),
    "a class for a module": (raised("ModuleNotFoundError: No module named 'AutoTokenizer'"), "unknown unknown-import", "AutoTokenizer"),
    "wrong place": (raised("ImportError: cannot import name 'get_last_checkpoint' from 'transformers'"), "code misplaced-name", "get_last_checkpoint"),
    "one frame, of a value": (raised("AttributeError: 'tuple' object has no attribute 'seed'", "trl/trainer/base.py __init__ set_seed(args.seed)", top=None), "code rejected-input", "seed"),
    "offline": (raised("huggingface_hub.errors.LocalEntryNotFoundError: Cannot find the requested files in the disk cache and outgoing traffic has been disabled."), "config offline", "disk cache"),
    "clone not installed": (raised("ModuleNotFoundError: No module named 'fine_tuner'", "/job/FineTuner-main/examples/run.py <module> import fine_tuner", top=None), "environment project-not-installed", "fine_tuner"),
    "a clone lacks its own name": (raised("ImportError: cannot import name 'print_model_info' from 'swift.utils' (/job/swift/utils/__init__.py)"), "code own-module", "print_model_info"),
    "swallowed import": (raised("ImportError: cannot import name 'SeeForCausalLM' from 'see.model' (/job/see/model/__init__.py)", "/job/see/__init__.py <module> from .model import SeeForCausalLM"), "environment swallowed-import", "SeeForCausalLM"),
    "a loader's reason": ("Failed to import see.net. Error: No module named 'timm'\n" + raised("ImportError: cannot import name 'Net' from 'see.model' (/job/see/model/__init__.py)"), "environment missing-package", "timm"),
    "an unrelated reason": ("Optional import failed: No module named 'timm'\n" + raised("ImportError: cannot import name 'Net' from 'see.model' (/job/see/model/__init__.py)"), "code own-module", "Net"),
    "Cython's frame": (raised("ImportError: the Arrow library did not start", 'pyarrow/__init__.py <module> from pyarrow.lib import x\n  File "pyarrow/lib.pyx", line 42, in init pyarrow.lib', top="import pyarrow"), "environment import-failed", "did not start"),
    "cut at the raise": (raised("", "transformers/training_args.py __post_init__ raise ValueError(\"the two strategies must match\")"), "config rejected-settings", "must match"),
    "two settings": ("ValueError: the limit of tokens is below the length. Increase batch_tokens or decrease context_len.", "config rejected-settings", "batch_tokens"),
    "no frames, of a name": ("NameError: name 'count' is not defined", "code likely-the-program", "count"),
    "no wheel": ("a.c:1:10: fatal error: fst.h: No such file or directory\nERROR: Failed building wheel for speller\n", "environment source-build-failed", "fst.h"),
    "own build": ("a.c:1:1: error: expected ';'\nERROR: Failed building editable for mine\nFailed to build mine\n", "unknown compile-error", "expected"),
    "misspelt": (raised("AttributeError: module 'torch' has no attribute 'zerros'", "torch/__init__.py __getattr__ raise AttributeError(name)"), "code misspelt-name", "zerros"),
    "own file hides a package": (raised("ImportError: cannot import name 'Dataset' from 'datasets' (/job/datasets.py)", "trl/trainer.py <module> from datasets import Dataset"), "code own-module", "Dataset"),
    "unpickled": (raised("ModuleNotFoundError: No module named 'mynet'", "torch/serialization.py find_class return super().find_class(mod_name, name)"), "unknown unknown-import", "mynet"),
    "two packages": (raised("ImportError: cannot import name 'Cache' from 'transformers'", "peft/model.py <module> from transformers import Cache"), "environment package-clash", "Cache"),
    "broken import": (raised("ValueError: 'x' is not a valid Backend", "trl/core.py <module> KIND = Backend(name)", top="import trl"), "environment import-failed", "Backend"),
    "old Python": (raised("TypeError: 'type' object is not subscriptable", "trl/core.py <module> def f(x: list[int]):", top="import trl"), "environment python-version", "subscriptable"),
    "library's NameError": (raised("NameError: name 'dist' is not defined", "deepspeed/utils/distributed.py find dist.get_rank()"), "environment undefined-name", "dist"),
    "program's NameError": (raised("NameError: name 'torch' is not defined", "/job/net.py build torch.zeros(1)"), "code program-error", "torch"),
    "stale command": (raised("ModuleNotFoundError: No module named 'tuner.cli'", "/opt/env/bin/tune <module> from tuner.cli import main", top=None), "environment incomplete-install", "tuner"),
    "no history": (raised(f"ImportError: cannot import name 'run' from 'tuner' ({SITE}/tuner/__init__.py)"), "environment removed-api", "tuner"),
    "model's code": (raised("AttributeError: 'GLMConfig' object has no attribute 'max_span'", "/h/modules/transformers_modules/glm/modeling.py __init__ n = config.max_span"), "environment outdated-model-code", "max_span"),
    "own ImportError": (raised("ImportError: No xformers", "/job/net.py build raise ImportError(message)"), "environment missing-package", "xformers"),
    "empty folder": (raised("ImportError: cannot import name 'load_dataset' from 'datasets' (unknown location)"), "environment empty-package", "datasets"),
    "not installed": (raised("ModuleNotFoundError: No module named 'llava'", "/job/llava/train/run.py <module> import llava", top=None), "environment project-not-installed", "llava"),
    "new argument": (raised("TypeError: _attend() missing 1 required positional argument: 'softcap'", "ring/attn.py forward out = _attend("), "environment package-clash", "softcap"),
    "own flags": (raised("AssertionError", "/job/run.py main assert args.seq_length is not None"), "config rejected-settings", "AssertionError"),
    "missing program": (raised("FileNotFoundError: [Errno 2] No such file or directory: 'numactl'", "deepspeed/utils/numa.py cores check_output(", "/usr/lib/python3.11/subprocess.py _execute_child raise error"), "environment missing-program", "numactl"),
    "syntax": ('  File "/job/train.py", line 1\n    def f(:\n          ^\nSyntaxError: invalid syntax\n', "code program-error", "invalid syntax"),
    "a kernel's instruction": (raised("RuntimeError: CUDA error: an illegal instruction was encountered"), "unknown cuda-fault", "illegal"),
    "own header": ("/job/k.cu:3:10: fatal error: cuda_utils.h: No such file or directory\n", "unknown compile-error", "cuda_utils"),
    "notebook": (NOTEBOOK, "environment package-clash", "custom_bwd"),
    "rich": (RICH, "config rejected-settings", "strategy must match"),
    "asserted package": (raised("AssertionError", "/job/attend.py run assert FLASH_ATTN_2_AVAILABLE"), "environment missing-package", "AssertionError"),
    "own version check": (raised("RuntimeError: this needs a newer version of peft", "/job/a.py f raise RuntimeError("), "environment unsupported-release", "newer version"),
    "library's data code": (raised("IndexError: list index out of range", "tuner/run.py go go()", "tuner/run.py load load()", "tuner/data/rows.py read text = line[3]"), "code rejected-input", "index"),
    "library's settings": (raised("ValueError: offload is not supported together with fsdp", "tuner/run.py go raise ValueError("), "config rejected-settings", "offload"),
    "library's kernel": (raised("AttributeError: 'NoneType' object has no attribute 'start'", "xformers/k.py make f = triton.jit(g)", "triton/runtime/jit.py __init__ src = found.start()"), "environment package-clash", "start"),
    "no frames, of data": ("UnicodeDecodeError: 'utf-8' codec can't decode byte 0x8d", "code likely-the-data", "utf-8"),
    "no frames, of nothing": ("RuntimeError: something went wrong", "unknown unrecognised-error", "went wrong"),
    "no route": (raised("TimeoutError: timed out", "urllib3/util/connection.py create_connection sock.connect(sa)"), "host connection-failed", "timed out"),
    "isolated build": ("Failed to build `flash-attn==2.8.2`\nModuleNotFoundError: No module named 'torch'", "environment build-isolation", "torch"),
    # Chains
    "clean-up fails": (BUG + DURING + raised("OSError: [Errno 28] No space left on device", "/job/a.py save f.write(x)"), "code program-error", "labels"),
    "cache miss": (
        raised("KeyError: ('2-.-0', 64)", "triton/runtime/jit.py run kernel = cache[key]", top=None) + DURING + raised("RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "triton/compiler.py load load_binary()"),
        "host ptx-newer-than-driver",
        "image is invalid",
    ),
    "fallback fails": (
        raised("ModuleNotFoundError: No module named 'flash_attn'", top="import flash_attn") + DURING + raised("NameError: name 'slow' is not defined", top="attend = slow"),
        "code program-error",
        "slow",
    ),
    "lazy import": (
        raised("ImportError: /x/flash.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "flash_attn/a.py <module> import b", top=None) + DIRECT + raised("RuntimeError: Failed to import transformers.models.llama", "transformers/utils/import_utils.py _get_module raise RuntimeError("),
        "environment torch-abi-mismatch",
        "_ZN3c104cuda",
    ),
    # Noise before and after
    "caught by a library": (BNB + BUG, "code program-error", "labels"),
    "caught, then needed": (BNB + raised("AttributeError: 'NoneType' object has no attribute 'cquantize_blockwise'", "bitsandbytes/functional.py q lib.cquantize_blockwise("), "environment missing-cuda-library", "libcudart"),
    "outlived": (raised("ModuleNotFoundError: No module named 'apex'", top="import apex") + STEPS + BUG, "code program-error", "labels"),
    "outlived, then killed": (BNB + STEPS + LAUNCHER.format(-9), "host killed", "-9"),
    "outlived, then a timeout": (BNB + STEPS + TIMEOUT, "unknown collective-timeout", "Watchdog"),
    "outlived to the end": (BNB + STEPS, "unknown no-error", ""),
    "buffered steps": (BUG + STEPS + PEER, "code program-error", "labels"),
    "peer first": (PEER + BUG, "code program-error", "labels"),
    "peer of a killed rank": (PEER + LAUNCHER.format(-9), "host killed", "-9"),
    "timeout, then abort": (TIMEOUT + "terminate called after throwing an instance of 'c10::DistBackendError'\n" + LAUNCHER.format(-6), "unknown collective-timeout", "Watchdog"),
    "optional libraries": (
        "W tensorflow/dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: cannot open shared object file\n"
        "n1:7:7 [0] NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file\n" + LAUNCHER.format(1),
        "unknown failed-silently",
        "return code = 1",
    ),
    "warning about the GPU": ("a.py:1: UserWarning: CUDA initialization: CUDA unknown error\n" + BUG, "code program-error", "labels"),
    "scheduler's word": (LAUNCHER.format(-9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\n", "host host-out-of-memory", "oom_kill"),
    "time limit": ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n" + LAUNCHER.format(-15), "config time-limit", "TIME LIMIT"),
    "bare kill": (STEPS + "Killed\n", "host killed", "Killed"),
    "cut before the exception": (STEPS + BUG.rpartition("KeyError")[0], "unknown cut-traceback", ""),
    "settings that do not parse": (raised("ValueError: Invalid escape", "toml/decoder.py load_value raise ValueError(reason)"), "config rejected-settings", "Invalid escape"),
    "nothing": (STEPS, "unknown no-error", ""),
    "unheard of": ("starting\nfrob: error: the frobnicator is upside down\nfrob: error: giving up\n", "unknown unrecognised-error", "upside down"),
    # Builds
    "compiler killed": ("FAILED: a.o\ng++: fatal error: Killed signal terminated program cc1plus\nninja: build stopped: subcommand failed.\n" + OP_FAILED, "host compiler-killed", "cc1plus"),
    "full disk": ("FAILED: a.o\na.cpp:9:1: fatal error: error writing to /tmp/cc1.s: No space left on device\n" + OP_FAILED, "host disk-full", "No space"),
    "unknown compile error in an op": ("FAILED: a.o\n/usr/include/a.h:9:1: error: 'x' was not declared\n" + OP_FAILED, "environment op-build-failed", "not declared"),
    "own kernel": ("FAILED: k.o\n/job/k.cu(9): error: expected a \";\"\nninja: build stopped: subcommand failed.\n" + raised("RuntimeError: Error building extension 'mine'", "torch/utils/cpp_extension.py run raise RuntimeError(message)"), "unknown compile-error", "expected a"),
    "assembler": ("a.s:4: Error: no such instruction: `vmovw'\nerror: command '/usr/bin/gcc' failed with exit code 1\n", "unknown build-failed", "no such instruction"),
    # Failed checks
    "check: crash": ("Fatal Python error: Segmentation fault\ncpu-adam: SIGSEGV in step (ops.py:40)\n", "environment check-crashed", "SIGSEGV"),
    "check: hang": ("zero2: timed out after 120 s in step (training.py:9)\n", "unknown check-hung", "timed out"),
    "check: numbers": ("cpu_adam: cpu_adam gives wrong numbers: error 0.3, tolerance 1e-05\n", "environment wrong-numbers", "wrong numbers"),
    "check: one rank": (PEER + "zero1: training gives wrong numbers: error 0.27\n", "environment wrong-numbers", "wrong numbers"),
    "check: lock": ("lock: the environment differs from its lock: tqdm is 1.0\n", "environment differs-from-lock", "tqdm"),
    "check: driver": ("gpu: the host has a GPU that torch cannot use: Found no NVIDIA driver\n", "host driver-missing", "no NVIDIA driver"),
}  # fmt: skip


@pytest.mark.parametrize("flatten", [False, True], ids=["clean", "flattened"])
@pytest.mark.parametrize("name", CASES)
def test_verdict(name, flatten):
    log, verdict, evidence = CASES[name]
    diagnosis = explain(log.replace("\n", " ") if flatten else log)
    assert f"{diagnosis.blame} {diagnosis.kind}" == verdict
    assert evidence in diagnosis.evidence
    assert diagnosis.blame == "environment" or not (diagnosis.command or diagnosis.pip)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (LAUNCHER.format(-7), "bus-error"),
        (LAUNCHER.format(-4), "illegal-instruction"),
        (LAUNCHER.format(247), "killed"),
        ("srun: error: n1: task 0: Exited with exit code 139", "segfault"),
        ("failed (exitcode: -6) local_rank: 0", "aborted"),
        ("Command 'x' died with <Signals.SIGKILL: 9>.", "killed"),
        ("SignalException: Process 9 got signal: 1", "hangup"),
        (LAUNCHER.format(255), "failed-silently"),
    ],
)
def test_signals_and_exit_codes(line, kind):
    assert explain(line).kind == kind


def test_the_fault_handler_names_the_crashed_frame():
    diagnosis = explain(
        'Fatal Python error: Segmentation fault\n\nThread 0x1 (most recent call first):\n  File "/a/wait.py", line 3 in wait\n\n'
        'Current thread 0x2 (most recent call first):\n  File "/a/adam.py", line 9 in step\n  File "/a/b.py", line 1 in <module>\n'
    )
    assert (diagnosis.kind, diagnosis.where) == ("segfault", "/a/adam.py, line 9, in step")


def test_a_hang_names_its_stage():
    waiting = "Using /c/torch_extensions/py311_cu121 as PyTorch extensions root...\n"
    assert explain(waiting).kind == explain(waiting + TIMEOUT).kind == "stale-extension-lock"
    compiling = explain(waiting + "Building extension module cpu_adam...\n")
    assert (compiling.blame, compiling.kind) == ("unknown", "no-error")
    assert "while an op was compiling" in compiling.cause


LAZY = "RuntimeError: Failed to import transformers.trainer because of the following error (look up to see its traceback):\n"
GENERATED = '  File "<string>", line 9, in kernel\n'
NO_WEIGHTS = raised("OSError: Error no file named model.safetensors found in directory out")


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        # These resemble a fault of the environment.
        ("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 500: named symbol not found", "driver-init-failed"),
        (raised("AttributeError: module 'collections' has no attribute 'OrderDict'"), "unknown-import"),
        (raised("AttributeError: module 'datasets' has no attribute 'Dataset'", "transformers/trainer.py load kind = datasets.Dataset"), "unknown-import"),
        (raised("AttributeError: module 'torch.nn' has no attribute 'Gelu'", "builder/parse.py layer made = eval(name)"), "misspelt-name"),
        (raised("ValueError: mutable default <class 'list'> for field rows is not allowed: use default_factory"), "program-error"),
        (LAZY + "cannot import name 'Dataset' from 'datasets' (/job/datasets.py)", "own-module"),
        # These resemble a fault of the program.
        (raised("AttributeError: module 'someplot' has no attribute 'draw'"), "unknown-import"),
        (raised("TypeError: SFTTrainer.__init__() got an unexpected keyword argument 'pakcing'"), "unknown-argument"),
        (f"Traceback (most recent call last):\n{GENERATED}KeyError: 'a1'", "unrecognised-error"),
        (raised(f"{GENERATED}KeyError: 'a1'", "triton/runtime/jit.py run return launch(grid)"), "library-error"),
        ('Traceback (most recent call last):\n  File "<string>", line 1, in <module>\nKeyError: 1', "program-error"),
        (raised("FileNotFoundError: [Errno 2] No such file or directory: 'a.yaml'", "omegaconf/omegaconf.py load with open(path) as f:"), "rejected-settings"),
        # The job goes on after a crash.
        ("job.sh: line 7: 311 Killed python train.py\n" + NO_WEIGHTS, "killed"),
        (NO_WEIGHTS + LAUNCHER.format(-9), "model-not-found"),
        # The job never started.
        ("slurmstepd: error: execve(): go.sh: Permission denied\nsrun: error: n1: task 0: Exited with exit code 13", "job-command"),
        ("slurmstepd: error: execve(): torchrun: No such file or directory", "launcher-missing"),
        ("srun: error: Task launch for 7.0 failed on node n1: Unable to layout tasks on given cpus", "job-refused"),
        ("OCI runtime create failed: nvidia-container-cli: initialization error", "container-has-no-gpu-runtime"),
    ],
)  # fmt: skip
def test_errors_that_look_like_another_kind(log, kind):
    assert explain(log, suggest=False).kind == kind


def test_a_lazy_import_is_judged_by_the_reason_that_it_gives():
    reason = "module 'torch' has no attribute 'newer'"
    diagnosis = explain(LAZY + reason, suggest=False)
    assert (diagnosis.kind, diagnosis.evidence.splitlines()[0]) == ("package-clash", reason)
    assert "transformers" in diagnosis.cause


def test_every_line_of_a_warning_gives_way_to_an_error():
    warning = (
        f"{SITE}/torch/cuda/__init__.py:283: UserWarning:\n"
        "    Minimum and Maximum cuda capability supported by this version of PyTorch is\n"
        "  warnings.warn(\n"
    )
    error = "Import error: cannot import name 'FluxPipeline' from 'diffusers'\n"
    assert explain(warning).kind == "torch-lacks-gpu-arch"
    assert "diffusers>=0.30" in explain(warning + error).pip


def test_a_patched_layer_is_an_override_whatever_its_name():
    frames = (
        "transformers/models/llama/modeling_llama.py forward out = self.self_attn(",
        "torch/nn/modules/module.py _call_impl return forward_call(*args, **kwargs)",
    )
    error = "TypeError: fast_attention() got an unexpected keyword argument '{}'"
    assert "transformers<4.43" in explain(raised(error.format("position_embeddings"), *frames)).pip
    assert explain(raised(error.format("attention_mask"), *frames)).blame == "code"


def test_a_table_that_is_filled_on_import_rules_out_no_environment():
    log = raised("KeyError: 'espeak'", "/job/speech/__init__.py <module> DEFAULT = FOUND['espeak']")
    assert "will not help" not in explain(log).fix


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (
            "CMake Error at CMakeLists.txt:9 (find_library):\n  Could not find cudnn\n"
            + raised("subprocess.CalledProcessError: Command '['cmake']' returned non-zero exit status 1."),
            "cmake-failed",
        ),
        (
            "Could not load library libnvrtc.so.12. Error: libnvrtc.so.12: cannot open shared object file\n"
            + raised("RuntimeError: cuDNN Frontend error: No execution plans support the graph."),
            "missing-cuda-library",
        ),
        (
            "ldconfig: Can't create temporary cache file /etc/ld.so.cache~: Read-only file system\n"
            "AssertionError: libcuda.so cannot found!\n",
            "triton-libcuda",
        ),
        ("IsADirectoryError: [Errno 21] Is a directory: 'images/.ipynb_checkpoints'", "missing-file"),
        ("Skipping, error: cannot identify image file 'data/._1.jpeg'", "damaged-file"),
    ],
)
def test_the_line_that_explains_is_chosen(log, kind):
    assert explain(log).kind == kind


@pytest.mark.parametrize(("column", "kind"), [(20, "python-2"), (4, "program-error"), (10, "program-error")])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_python_2_is_told_by_where_it_points(column, kind, end):
    lines = [
        '  File "train.py", line 3',
        '    print(f"{steps}!")',
        f"{' ' * column}^",
        "SyntaxError: invalid syntax",
    ]
    assert explain(end.join(lines)).kind == kind


@pytest.mark.parametrize(("module", "installed"), [("coqpit", True), ("my_utils", False)])
def test_a_folder_with_no_code_is_the_environments_unless_its_name_is_the_programs(module, installed):
    diagnosis = explain(raised(f"ImportError: cannot import name 'Base' from '{module}' (unknown location)"))
    assert (diagnosis.blame == "environment") is installed


def test_a_setting_that_another_release_saved():
    error = "TypeError: __init__() got an unexpected keyword argument 'gpu_ids'"
    diagnosis = explain(
        raised(error, "accelerate/commands/config/config_args.py from_yaml_file return cls(**config_dict)")
    )
    assert (diagnosis.blame, diagnosis.pip, diagnosis.command) == ("environment", None, None)
    assert "`gpu_ids`" in diagnosis.cause


def test_a_library_that_misses_an_attribute_of_a_compiled_class_is_of_another_release():
    error = "AttributeError: 'torch._C._distributed_c10d.ProcessGroup' object has no attribute 'options'"
    assert explain(raised(error, "deepspeed/a.py backend group.options")).blame == "environment"
    assert explain(raised(error, top="group.options")).blame == "code"


def test_transformers_slips_below_a_models_own_code():
    model = "/h/modules/transformers_modules/net/modeling.py __init__ self.post_init()"
    below = [f"transformers/modeling_utils.py {name} self.step()" for name in ("post_init", "prepare", "tie")]
    error = "AttributeError: 'Net' object has no attribute 'ties'"
    assert explain(raised(error, model, *below)).kind == "outdated-model-code"


def test_a_crash_of_tritons_compiler_is_not_the_programs():
    log = raised("RuntimeError: PassManager::run failed", "triton/compiler/compiler.py compile pm.run(mod)")
    crash = "UNREACHABLE executed at /project/lib/Dialect/TritonGPU/Transforms/Pass.cpp:41!"
    limit = "error: Conversion from/to f8e4m3nv is only supported on compute capability >= 90"
    kinds = [explain(f"{before}\n{log}").kind for before in ("", crash, limit)]
    assert kinds == ["triton-pass-failed", "triton-compiler-crash", "gpu-lacks-feature"]


def test_a_missing_variable_is_a_setting(monkeypatch):
    monkeypatch.delenv("DATA_ROOT", raising=False)
    done = subprocess.run(
        [sys.executable, "-c", "import os; os.environ['DATA_ROOT']"], capture_output=True, text=True
    )
    answer = explain(done.stderr)
    assert (answer.blame, answer.cause) == ("config", "The environment variable DATA_ROOT is not set.")


@pytest.mark.parametrize(("name", "blame"), [("pool_ext", "environment"), ("to_cuda", "code")])
def test_a_projects_own_extension_was_never_built(name, blame):
    error = f"ImportError: cannot import name '{name}' from 'det.ops' (/job/det/ops/__init__.py)"
    assert explain(raised(error, f"/job/det/ops/pool.py <module> from . import {name}")).blame == blame


def test_a_class_of_another_library_is_looked_for_there():
    log = raised("ImportError: cannot import name 'TrainingArguments' from 'trl'")
    assert explain(log).fix == "Take it from transformers."
