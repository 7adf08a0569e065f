"""Write envbuilder/diagnose/sources/ from the libraries' released wheels: python scripts/line_history.py INDEX_URL

envbuilder/diagnose/listings.py describes the format. Libraries that are named after INDEX_URL are read alone.
"""

import lzma
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import groupby

from released_files import releases, sources

from envbuilder.diagnose.listings import FOLDER, UNQUOTED, mark

SINCE = "2021-06"
_MODELS = (
    "(llama|mistral|mixtral|qwen2|qwen2_vl|qwen2_5_vl|qwen3|qwen3_vl|gemma|gemma2|gemma3|phi3|llava|clip|bert|gpt2"
    "|opt|t5|whisper)"
)
_LIGHTNING = (
    r"(__init__|trainer/(trainer|call|connectors/\w+)|loops/\w*(fit|epoch)_loop|core/(module|saving))"
)
# The modules through which most tracebacks pass, as verbose regular expressions.
MODULES = {
    "accelerate": r"""\w+ | commands/launch
        | utils/(__init__|modeling|operations|dataclasses|deepspeed|fsdp_utils|other|imports)""",
    "bitsandbytes": r"__init__ | cextension | functional | nn/\w+ | autograd/_functions | optim/optimizer",
    "datasets": r"""__init__ | load | builder | arrow_(dataset|writer) | dataset_dict | data_files | iterable_dataset
        | features/features | formatting/\w+ | utils/py_utils""",
    "deepspeed": r"""__init__ | launcher/(runner|launch) | comm/\w+ | ops/(op_builder/builder|adam/\w+) | utils/nvtx
        | elasticity/\w+ | runtime/(engine|config\w*|utils|bf16_optimizer|fp16/\w+)
        | runtime/zero/(stage\w+|partition\w+|parameter_offload)""",
    "diffusers": r"""\w+ | utils/(__init__|import_utils|dynamic_modules_utils|hub_utils|peft_utils)
        | loaders/(lora\w*|peft|unet) | pipelines/pipeline_\w*utils
        | models/(modeling_utils|attention\w*|resnet|embeddings|(unets/)?unet_2d_(condition|blocks))""",
    "huggingface_hub": r"""file_download | _snapshot_download | hf_file_system
        | utils/_(validators|http|errors|deprecation)""",
    "lightning": rf"__init__ | pytorch/{_LIGHTNING}",
    "peft": r"\w+ | utils/\w+ | tuners/(\w+|lora/(__init__|model|layer|bnb|config))",
    "pytorch_lightning": _LIGHTNING,
    "sentence_transformers": r"""__init__ | SentenceTransformer | trainer | training_args | model_card | util
        | models/Transformer""",
    "torch": r"""__init__ | _tensor | _ops | _utils | library | serialization | autograd/(__init__|function|graph)
        | cuda/__init__ | nn/(functional|modules/module|parallel/distributed) | optim/(optimizer|lr_scheduler)
        | distributed/(run|launch|launcher/api|distributed_c10d) | _dynamo/eval_frame
        | utils/(checkpoint|cpp_extension|_contextlib|data/dataloader)""",
    "transformers": rf"""(?!\w*(_tf_|_flax_|testing|convert_|keras))\w+ | generation/(utils|configuration_utils)
        | utils/(__init__|import_utils|hub|generic|versions|deprecation|quantization_config) | data/data_collator
        | integrations/(deepspeed|integration_utils|bitsandbytes|peft|\w+_attention)
        | models/auto/(auto_factory|\w+ion_auto|processing_auto|modeling_auto) | models/{_MODELS}/modeling_{_MODELS}""",
    "triton": r"__init__ | runtime/(jit|autotuner|build|driver) | compiler/compiler",
    "trl": r"""__init__ | import_utils | core | data_utils | models/(utils|modeling_base)
        | trainer/(__init__|utils|(sft|dpo|grpo|ppo|kto|orpo|reward|gkd|rloo)_(trainer|config))""",
    "vllm": r"""__init__ | entrypoints/llm | engine/(arg_utils|llm_engine) | transformers_utils/(config|tokenizer)
        | v1/engine/(core|llm_engine)""",
}
_DOCSTRING = re.compile(r'(?s)r?""".*?"""')
_SCOPE = re.compile(r"(?:async def|def|class) (\w+)")
_NEVER_QUOTED = re.compile(r"$|#|[\"')\]}]|f[\"']|def |else:|try:|\w+(?:=.*|: .*)?,$")


@dataclass
class Line:
    mark: str
    first: int
    end: int


def marks(source: str) -> Iterator[str]:
    scopes = [(-1, "<module>")]
    for line in _DOCSTRING.sub(lambda found: "\n" * found[0].count("\n") + '"', source).split("\n"):
        text = line.lstrip()
        depth = len(line) - len(text)
        while re.match(r"[\w@]", text) and depth <= scopes[-1][0]:
            scopes.pop()
        yield UNQUOTED if _NEVER_QUOTED.match(text) else mark(scopes[-1][1], text)
        if opened := _SCOPE.match(text):
            scopes.append((depth, opened[1]))


def weave(woven: list[Line], lines: list[str], release: int) -> list[Line]:
    """With one more release. A line that it keeps lasts longer, and a new one goes in at its place."""
    places = [n for n, line in enumerate(woven) if line.end == release]
    old, added = [woven[n].mark for n in places], defaultdict(list)
    for step, low, high, start, stop in SequenceMatcher(None, old, lines).get_opcodes():
        if step == "equal":
            for place in places[low:high]:
                woven[place].end += 1
        else:
            after = places[high - 1] + 1 if high else 0
            added[after] += [Line(one, release, release + 1) for one in lines[start:stop]]
    return [line for n in range(len(woven) + 1) for line in (*added.get(n, ()), *woven[n : n + 1])]


def write(index: str, library: str) -> None:
    files, wanted = (
        releases(index, library, SINCE),
        re.compile(rf"(?x){library}/((?:{MODULES[library]})\.py)"),
    )
    modules: defaultdict[str, list[Line]] = defaultdict(list)
    last: dict[str, object] = {}
    for number, (version, file) in enumerate(files.items()):
        print(library, version, file=sys.stderr)
        before, last = last, {}
        for path, change, read in sources(file):
            if found := wanted.fullmatch(path):
                last[name := found[1]] = change
                if before.get(name) != change:
                    modules[name] = weave(modules[name], [*marks(read().decode(errors="replace"))], number)
                else:
                    for line in modules[name]:
                        line.end += line.end == number
    rows = [" ".join(f"{version}@{file['upload-time'][:7]}" for version, file in files.items())]
    for name, woven in sorted(modules.items()):
        runs = groupby(woven, lambda line: f"{line.first}-{line.end}:")
        rows.append(" ".join([name, *(key + "".join(one.mark for one in run) for key, run in runs)]))
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{library}.xz").write_bytes(lzma.compress("\n".join([*rows, ""]).encode()))


def main(index: str, *only: str) -> None:
    with ProcessPoolExecutor(4) as pool:
        list(pool.map(partial(write, index), only or MODULES))


if __name__ == "__main__":
    main(*sys.argv[1:])
