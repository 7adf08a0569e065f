"""diffusers, on a tiny random UNet. It runs under releases from mid-2023 on."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from . import device, environ
from .context import Context, Details, compare, learned, require


def denoise(context: Context) -> Details:
    """The UNet learns to predict noise, and its saved pipeline takes two steps of sampling."""
    environ.offline(context.work)
    import diffusers

    # Each is loaded at its first use, and brings in peft and transformers where they are installed.
    used = ["AutoencoderKL", "UNet2DConditionModel"]
    used += ["StableDiffusionPipeline"] if importlib.util.find_spec("transformers") else []
    for name in used:
        getattr(diffusers, name)
    here, folder = device.start(context), str(context.work / "pipeline")
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).to(here)
    scheduler = diffusers.DDPMScheduler(num_train_timesteps=20)
    images, noise = torch.randn(2, 2, 3, 8, 8).to(here)
    times = torch.tensor([5, 15], device=here)
    noisy = scheduler.add_noise(images, noise, times)

    def loss(network: Any) -> Any:
        return torch.nn.functional.mse_loss(network(noisy, times).sample, noise)

    before, optimizer = loss(unet).item(), torch.optim.AdamW(unet.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        loss(unet).backward()
        optimizer.step()
    diffusers.DDPMPipeline(unet=unet, scheduler=scheduler).save_pretrained(folder)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder).to(here)
    error = compare("the saved UNet", loss(pipeline.unet), loss(unet), 1e-3)
    sampled = torch.as_tensor(pipeline(num_inference_steps=2, output_type="np").images)
    require(sampled.shape == (1, 8, 8, 3) and sampled.isfinite().all(), "sampling gives wrong numbers")
    return {**learned(before, loss(unet).item()), "errors": {"reloaded": error}}
