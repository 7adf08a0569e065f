"""One rank of the job that torchrun starts across nodes. After each check it rewrites FOLDER/RANK.json."""

from __future__ import annotations

import faulthandler
import functools
import importlib
import json
import os
import resource
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import environ, supervisor
from .context import Context, Failure

if TYPE_CHECKING:
    from .context import Details

# What torchrun gives a rank, and the network's settings: here they are the thing that is checked.
_JOB = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "MASTER_",
    "TORCHELASTIC_",
    "TORCH_NCCL_",
    "NCCL_",
    "GLOO_",
)
_FLOATS = {"cpu": 1 << 20, "cuda": 1 << 25}
_TRIALS = 5
_MEASURE_SECONDS = 2
_STACK_SECONDS = 120


def _best_rate(context: Context, group: Any = None) -> float:
    """Bytes a second in an all-reduce, as NCCL's own tests count bus bandwidth. A slow link gets few bytes."""
    import torch
    import torch.distributed as dist

    from . import device

    here, full, size = device.start(context), _FLOATS[context.device], dist.get_world_size(group)
    data, best, spent = torch.zeros(full, device=here), 0.0, 0.0

    def slowest(seconds: float) -> float:
        agreed = torch.tensor([seconds], device=here)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
        return float(agreed.item())

    slowest(0)
    for count in (full // 64, full // 8, *[full] * _TRIALS):
        started = time.perf_counter()
        dist.all_reduce(data[:count], group=group)
        data[0].item()  # waits for the GPU
        seconds = slowest(time.perf_counter() - started)
        best, spent = max(best, 4 * count / seconds), spent + seconds
        if spent > _MEASURE_SECONDS:
            break
    return float(best * 2 * (size - 1) / size)


def _gpu_speed(context: Context) -> Details:
    import torch

    from . import device

    here, side, times = device.start(context), 2048, []
    square = torch.ones(side, side, device=here)
    for _ in range(2 * _TRIALS):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return {"gpu": torch.cuda.get_device_name(here), "index": here.index, "flops": 2 * side**3 / min(times)}


def speed(context: Context, ranks: list[int]) -> Details:
    """Of all ranks together, and of the links in a ring of each node's first rank."""
    import torch.distributed as dist

    firsts = [sum(ranks[:node]) for node in range(len(ranks))]
    order = [*range(0, len(firsts), 2), *range(1, len(firsts), 2)]  # so that pairs run side by side
    pairs = dict.fromkeys(tuple(sorted((firsts[node - 1], firsts[node]))) for node in order)
    groups = {pair: dist.new_group(list(pair)) for pair in pairs}
    links = [_best_rate(context, group) for pair, group in groups.items() if context.rank in pair]
    found = {"backend": dist.get_backend(), "links": links, "all_reduce": _best_rate(context)}
    return {**found, **(_gpu_speed(context) if context.on_gpu else {})}


def _prepare(folder: Path, device: str) -> None:
    job = {name: value for name, value in os.environ.items() if name.startswith(_JOB)}
    environ.clean(device)
    del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
    os.environ.update(
        job, LOCAL_SIZE=job["LOCAL_WORLD_SIZE"], NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET"
    )
    os.environ["NCCL_DEBUG_FILE"] = str(folder / f"nccl-{job['RANK']}.log")
    environ.private_caches(folder / job["RANK"])
    os.chdir(folder / job["RANK"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()


def main(path: str) -> None:
    folder = Path(path)
    plan = json.loads((folder / "plan").read_bytes())
    _prepare(folder, plan["device"])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    context = Context(plan["device"], plan["lock"], tuple(plan["capabilities"]), size, Path.cwd(), rank)
    result: dict[str, Any] = {"passed": {}}
    save = functools.partial(supervisor.write_json, folder / f"{rank}.json", result)
    try:
        distributed = importlib.import_module(".distributed", __package__)
        save()  # it has started, and now waits for the others

        def zero(stage: int) -> Any:
            return importlib.import_module(".training", __package__).zero(context, stage)

        checks: dict[str, Callable[[], Details]] = {
            "node-collectives": lambda: distributed.collectives(context),
            "node-speed": lambda: speed(context, plan["ranks"]),
            "node-zero2": lambda: zero(2),
            "node-zero3": lambda: zero(3),
        }
        for name in plan["checks"]:
            faulthandler.dump_traceback_later(_STACK_SECONDS)
            result["passed"][name] = {**checks[name](), "rank": rank}
            save()
    except BaseException as error:
        traceback.print_exc()
        message, fix = (
            (str(error), error.fix) if isinstance(error, Failure) else (supervisor.explain(error), "")
        )
        result["failure"] = {"rank": rank, "message": message, "fix": fix, "time": time.time()}
        save()
        os._exit(1)
    faulthandler.cancel_dump_traceback_later()
    time.sleep(86_400)  # until the agent ends it: a rank that left could break a collective of another
