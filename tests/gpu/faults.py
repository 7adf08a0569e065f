"""Wrong implementations. This runs in the real stack, copied into the checks' own package."""

import importlib

import torch
import torch.distributed as dist

from . import model

functional = torch.nn.functional


def wrap(owner, name, wrapper):
    """The checks' references are in float64, and keep the right implementation."""
    right = getattr(owner, name)

    def wrong(*args, **kwargs):
        first = next(args[0].parameters()) if isinstance(args[0], torch.nn.Module) else args[0]
        if getattr(first, "dtype", None) == torch.float64:
            return right(*args, **kwargs)
        return wrapper(right, *args, **kwargs)

    setattr(owner, name, wrong)


def with_gradient_times(tensor, factor):
    return tensor * factor - tensor.detach() * (factor - 1)


def gradients_times(factor):
    wrap(model.Transformer, "forward", lambda right, *args: with_gradient_times(right(*args), factor))


def result_times(owner, name, factor):
    wrap(owner, name, lambda right, *args, **kwargs: right(*args, **kwargs) * factor)


def settings(**changes):
    right, match = dict(model.ADAM), model.match_reference
    model.ADAM.update(changes)
    model.match_reference = lambda *args: model.ADAM.update(right) or match(*args)


def cpu_adam_step(wrapper):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    wrap(DeepSpeedCPUAdam, "step", wrapper)


def stale_shard():
    """The second rank's share misses the last step, which no loss can show."""
    steps = iter(range(model.STEPS - 1, -1, -1))
    cpu_adam_step(lambda right, self: right(self) if next(steps) or not dist.get_rank() else None)


def adam_with(change):
    def step(right, self):
        change(self.param_groups[0])
        right(self)

    cpu_adam_step(step)


def signs_only(right, optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.data -= model.ADAM["lr"] * weight.grad.sign()


def no_optimizer_state():
    from deepspeed import DeepSpeedEngine

    wrap(DeepSpeedEngine, "load_checkpoint", lambda right, *args: right(*args, load_optimizer_states=False))


def layer_times(name, factor):
    layer = getattr(importlib.import_module("bitsandbytes.nn"), name)
    result_times(layer, "forward", factor)


def compiled_gradient_times(factor):
    torch.compile = lambda function, **_: lambda *args: with_gradient_times(function(*args), factor)


FAULTS = {
    "scale": lambda: gradients_times(256),
    "sum-for-mean": lambda: gradients_times(2),
    "averaged-twice": lambda: gradients_times(0.5),
    "no-momentum": lambda: settings(betas=(0.0, 0.99)),
    "short-steps": lambda: settings(lr=0.35 * model.ADAM["lr"]),
    "long-steps": lambda: settings(lr=3 * model.ADAM["lr"]),
    "signs-only": lambda: cpu_adam_step(signs_only),
    "stale-shard": stale_shard,
    "no-optimizer-state": no_optimizer_state,
    "op-scale": lambda: adam_with(lambda group: [weight.grad.mul_(2) for weight in group["params"]]),
    "op-no-momentum": lambda: adam_with(lambda group: group.update(betas=(0.0, 0.95))),
    "op-no-decay": lambda: adam_with(lambda group: group.update(weight_decay=0.0)),
    "no-bias": lambda: wrap(functional, "linear", lambda right, x, weight, bias: right(x, weight, 0 * bias)),
    "backward-scale": lambda: wrap(functional, "conv2d", lambda right, *a: with_gradient_times(right(*a), 2)),
    "no-mask": lambda: wrap(functional, "scaled_dot_product_attention", lambda right, *a, **_: right(*a)),
    "factor-scale": lambda: result_times(torch.linalg, "cholesky", 1.01),
    "kernel-scale": lambda: result_times(torch.special, "i0e", 1.01),
    "nf4-scale": lambda: layer_times("Linear4bit", 1.1),
    "int8-scale": lambda: layer_times("Linear8bitLt", 1.1),
    "compiled-scale": lambda: compiled_gradient_times(1.01),
    "mean-for-sum": lambda: wrap(dist, "all_reduce", lambda right, total: [right(total), total.div_(2)]),
    "no-broadcast": lambda: wrap(dist, "broadcast", lambda *_: None),
}


def with_fault(context, fault, function, arguments):
    FAULTS[fault]()
    module, _, name = function.partition(".")
    return getattr(importlib.import_module(f".{module}", __package__), name)(context, **arguments)


def bounds_of(context, precision):
    """DeepSpeed has no fp16 for the CPU, so this holds plain training to that precision's bounds."""
    network = model.build()
    losses = model.fit(network, torch.optim.AdamW(network.parameters(), **model.ADAM), model.batch)
    return model.match_reference(losses, model.weights(network), precision)
