"""Find out what `diagnose`'s pip lines break.

    python benchmarks/side_effects.py FOLDER [--failures 30] [--seed 0]

An environment of one month trains cures_program.py. Another program imports a package that it lacks, or a name that
came up to 18 months later. The line that is printed for that log alone is run with pip, and then both programs again.
A raised library may rightly refuse the first program's arguments, so its imports are also tried alone.
"""

import argparse
import os
import random
import subprocess
from collections import Counter
from pathlib import Path

from cures import LIBRARIES, MONTHS, Bench

from envbuilder.diagnose import explain, history

PACKAGES = """
    albumentations cv2 evaluate gradio kornia librosa lightning open_clip optimum sentence_transformers skimage timm
    torchmetrics wandb
""".split()  # noqa: SIM905
THE_REST = "import datasets, peft; from diffusers import UNet2DModel; from trl import SFTTrainer"
AHEAD = 18  # months


def later_import(chance: random.Random, month: str) -> str:
    if chance.random() < 1 / 3:
        return f"import {chance.choice(PACKAGES)}"
    library, now = chance.choice(LIBRARIES).replace("-", "_"), 12 * int(month[:4]) + int(month[5:])
    names = [
        span.key.partition(".")[2]
        for span in history.matching(library, rf"{library}\.[A-Z]\w+")
        if not span.gone and now < history.month(library, span.runs[0][0]) <= now + AHEAD
    ]
    return f"from {library} import {chance.choice(names)}" if names else later_import(chance, month)


def failure(bench: Bench, source: str) -> str:
    (program := bench.home / "imports.py").write_text(source)
    done = subprocess.run([bench.python, program], capture_output=True, text=True, check=False)
    return done.stderr.replace('File "/', f'File "{bench.root}') if done.returncode else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--failures", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    bench, tally = Bench(arguments.folder.absolute(), arguments.seed, elsewhere=True), Counter[str]()
    chance = random.Random(arguments.seed)
    while tally["failures"] < arguments.failures:
        source = later_import(chance, month := chance.choice(MONTHS))
        bench.install(month)
        if not (log := failure(bench, source)):
            continue
        if line := explain(log).pip:
            bench.run(line)
        errors = {
            "cured": failure(bench, source),
            "the rest imports": failure(bench, THE_REST),
            "still trains": bench.train(month),
        }
        passed = [check for check, error in errors.items() if not error]
        tally.update(["failures", *passed, *["all three"] * (passed == [*errors])])
        print(
            month,
            source,
            passed,
            line,
            *(explain(e).evidence for e in errors.values() if e),
            sep="\n  ",
            flush=True,
        )
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    os.environ.setdefault("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    main()
