#!/usr/bin/env python3
"""Train the demo model, weights/demo.npz, on generated ellipses. Needs PyTorch, and uses a GPU if it has one.

The large kernels stay at their seeded values, so that the file need not hold them. Only the small
kernels, the biases and the batch norms learn.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from unetcl.files import replacing
from unetcl.formats.demo import WIDTHS, seeded_kernels
from unetcl.images.sample import draw_sample

LARGEST_TRAINED_KERNEL = 30_000  # values
HELD_OUT_SEEDS = range(100)
FIRST_TRAINING_SEED = 1000
TARGET_DICE = 0.99
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        for kernel in seeded_kernels().values():
            conv = nn.Conv2d(*kernel.shape[2:], 3, padding=1)
            weights = torch.from_numpy(kernel).permute(3, 2, 0, 1).contiguous()
            conv.weight = nn.Parameter(weights, requires_grad=kernel.size <= LARGEST_TRAINED_KERNEL)
            self.convs.append(conv)
            self.norms.append(nn.BatchNorm2d(conv.out_channels, eps=1e-3))
        self.convs.append(nn.Conv2d(WIDTHS[0], 1, 1))

    def block(self, x: torch.Tensor, index: int) -> torch.Tensor:
        for layer in 2 * index, 2 * index + 1:
            x = functional.relu(self.norms[layer](self.convs[layer](x)))
        return x

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        depth, skips = len(WIDTHS) - 1, []
        for index in range(depth):
            skips.append(self.block(x, index))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.block(x, depth)
        for index in range(depth + 1, 2 * depth + 1):
            x = self.block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1), index)
        return self.convs[-1](x)[:, 0]

    def trained(self) -> dict[str, np.ndarray]:
        """What was learnt, in Keras's names and layouts."""
        values = {}
        for number, conv in enumerate(self.convs, 1):
            if conv.weight.requires_grad:
                values[f"conv2d_{number}/kernel"] = conv.weight.permute(2, 3, 1, 0)
            values[f"conv2d_{number}/bias"] = conv.bias
        for number, norm in enumerate(self.norms, 1):
            tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
            for name, tensor in zip(
                ("gamma", "beta", "moving_mean", "moving_variance"), tensors, strict=True
            ):
                values[f"batch_normalization_{number}/{name}"] = tensor
        return {name: tensor.detach().contiguous().cpu().numpy() for name, tensor in values.items()}


def as_tensors(samples: list[tuple[np.ndarray, np.ndarray]]) -> tuple[torch.Tensor, torch.Tensor]:
    images, masks = (
        torch.from_numpy(np.stack(arrays)).to(DEVICE).float() for arrays in zip(*samples, strict=True)
    )
    return images.permute(0, 3, 1, 2) / 256 - 0.5, masks


def draw_batch(random: np.random.Generator, count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Square crops of new samples. Half of them hold a part of the ellipse for sure."""
    crops = []
    for index in range(count):
        image, mask = draw_sample(int(random.integers(FIRST_TRAINING_SEED, 2**32)))
        centre = random.choice(np.argwhere(mask)) if index % 2 else random.integers(224, size=2)
        top, left = np.clip(centre - random.integers(side, size=2), 0, 224 - side)
        box = np.s_[top : top + side, left : left + side]
        crops.append((image[box], mask[box]))
    return as_tensors(crops)


def fit(
    network: Network, random: np.random.Generator, side: int, batch: int, steps: int, rate: float
) -> None:
    optimiser = torch.optim.Adam([value for value in network.parameters() if value.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        images, masks = draw_batch(random, batch, side)
        logits = network(images)
        found = logits.sigmoid()
        soft_dice = (2 * (found * masks).sum() + 1) / (found.sum() + masks.sum() + 1)
        loss = functional.binary_cross_entropy_with_logits(logits, masks) + 1 - soft_dice
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 20 == 0:
            print(f"{side}×{side} step {step}: loss {loss.item():.4f}", flush=True)


@torch.no_grad()
def settle_batch_norms(network: Network, random: np.random.Generator) -> None:
    """Take the statistics from whole images, of which the deep layers see far less padding than of crops."""
    for norm in network.norms:
        norm.reset_running_stats()
        norm.momentum = None
    for _ in range(3):
        network(draw_batch(random, 8, 224)[0])
    network.eval()


@torch.no_grad()
def held_out_dice(network: Network) -> list[float]:
    scores = []
    for seed in HELD_OUT_SEEDS:
        images, masks = as_tensors([draw_sample(seed)])
        found = network(images) > 0
        scores.append(float(2 * (found * masks).sum() / (found.sum() + masks.sum())))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "weights/demo.npz")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    network, random = Network().to(DEVICE, memory_format=torch.channels_last), np.random.default_rng(0)

    fit(network, random, side=64, batch=8, steps=400, rate=1e-2)
    settle_batch_norms(network, random)
    fit(network, random, side=224, batch=4, steps=400, rate=2e-3)

    scores = held_out_dice(network)
    print(f"Dice on {len(scores)} held-out images: mean {np.mean(scores):.4f}, lowest {min(scores):.4f}")
    if np.mean(scores) < TARGET_DICE:
        raise SystemExit(f"That is below {TARGET_DICE}, so nothing was written.")
    with replacing(args.output) as temporary:
        np.savez_compressed(temporary, **network.trained())
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    main()
