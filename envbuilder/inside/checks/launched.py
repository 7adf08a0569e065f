"""Checks that start a program of their own: the user's scripts, and `accelerate launch`."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path

from .context import Context, Details, Failure, require, run


def script(context: Context, path: str, sha256: str) -> Details:
    """It passes by exiting 0. Python runs it, unless it is some other executable."""
    own_program = not path.lower().endswith(".py") and os.access(path, os.X_OK)
    run([path] if own_program else ["bash" if path.lower().endswith(".sh") else sys.executable, path])
    return {"sha256": sha256}


def accelerate(context: Context) -> Details:
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 2, "gradient_accumulation_steps": 1, "zero3_init_flag": False},
        "mixed_precision": "no",
        "num_machines": 1,
        "machine_rank": 0,
        "num_processes": context.world_size,
        "main_process_ip": os.environ["MASTER_ADDR"],
        "main_process_port": int(os.environ["MASTER_PORT"]),
        "use_cpu": False,
    }
    config, result = context.work / "accelerate.json", context.work / "result.json"
    config.write_text(json.dumps(settings))
    (context.work / "context.json").write_text(json.dumps([context.device, context.world_size]))
    program = [str(Path(__file__).parents[1] / "__main__.py"), "checks.accelerated", str(context.work)]
    try:
        run([sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, *program])
    except Failure as failure:
        if not importlib.util.find_spec("transformers"):
            failure.fix = (
                "accelerate needs transformers to use DeepSpeed. Add it: `make --with transformers`."
            )
        raise
    require(result.exists(), "accelerate launch exited with status 0 and gave no result")
    return dict(json.loads(result.read_bytes()))
