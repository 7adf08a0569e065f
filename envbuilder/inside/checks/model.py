"""A small seeded transformer, its data, and what counts as having trained it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .context import Details, require, rounded

STEPS = 12
BATCH = 8
ADAM = {"lr": 4e-3, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.0}  # only a gradient moves a weight
_TOKENS, _LENGTH, _WIDTH, _HEADS = 64, 16, 64, 2
_MUST_FALL_TO = 0.8


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )

    def forward(self, state: Any) -> Any:
        parts = self.query_key_value(self.norm(state)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        state = state + self.mix(attended.transpose(1, 2).flatten(2))
        return state + self.feed(state)


class Transformer(nn.Module):  # type: ignore[misc]
    """Takes rows of tokens, and gives its loss at guessing each next one."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_TOKENS, _WIDTH)
        self.places = nn.Embedding(_LENGTH, _WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(_WIDTH, _TOKENS)

    def forward(self, rows: Any) -> Any:
        state = self.tokens(rows[:, :-1]) + self.places(torch.arange(_LENGTH, device=rows.device))
        scores = self.head(self.blocks(state)).float()
        return nn.functional.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten())


def build(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    return Transformer()


def batch(step: int, rank: int = 0) -> Any:
    """Rows that count upwards, from other tokens at each step and on each rank."""
    first = torch.randint(_TOKENS, (BATCH, 1), generator=torch.Generator().manual_seed(1000 * rank + step))
    return (first + torch.arange(_LENGTH + 1)) % _TOKENS


def weights(network: Any) -> dict[str, Any]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in network.named_parameters()}


def fit(network: Any, optimizer: Any, batches: Callable[[int], Any]) -> list[float]:
    losses = []
    for step in range(STEPS):
        loss = network(batches(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def judge(losses: Sequence[float], trained: dict[str, Any]) -> Details:
    require(all(map(math.isfinite, losses)), f"training gives wrong numbers: the losses are {losses}")
    first = weights(build())
    still = [name for name, weight in trained.items() if torch.equal(weight, first[name].to(weight.dtype))]
    require(trained.keys() == first.keys(), "the trained model has other weights than the first")
    require(
        not still, f"training gives wrong numbers: {len(still)} weights did not move, such as {still[:1]}"
    )
    require(
        losses[-1] < _MUST_FALL_TO * losses[0],
        f"training gives wrong numbers: the loss did not fall ({losses[0]:.3f} to {losses[-1]:.3f})",
    )
    return {"losses": [rounded(loss) for loss in losses]}


def reference_losses(world_size: int) -> list[float]:
    """One process, on the CPU, in float64, with torch's AdamW and all the ranks' data."""
    network = build().double()
    optimizer = torch.optim.AdamW(network.parameters(), **ADAM)
    return fit(network, optimizer, lambda step: torch.cat([batch(step, rank) for rank in range(world_size)]))
