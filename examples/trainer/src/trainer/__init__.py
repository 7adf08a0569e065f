"""Fit a line with ZeRO-2, in one process, on a GPU if there is one."""

import logging
import os
import socket

STEPS = 5
CONFIG = {
    "train_batch_size": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}


def main() -> None:
    import deepspeed
    import torch
    from termcolor import colored

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    # With no GPU, DeepSpeed would first compile this op, which one process has no use for.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    model = torch.nn.Linear(8, 1)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)[0]
    batch = torch.ones(4, 8, device=engine.device)
    for step in range(1, STEPS + 1):
        loss = (engine(batch) - 5).square().mean()
        engine.backward(loss)
        engine.step()
        print(colored(f"step {step}: loss {loss:.2f}", "green"))
