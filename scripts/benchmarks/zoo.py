"""The U-Nets that people deploy, at their real widths, with seeded weights: what speed is judged on.

Needs torch, segmentation-models-pytorch, monai and dynamic-network-architectures.
`python zoo.py FOLDER [NAME...]` writes them as ONNX files.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Entry(NamedTuple):
    create: Callable[[], nn.Module]
    channels: int
    size: tuple[int, ...]


class Classic(nn.Module):
    """Ronneberger's network as it is usually written in PyTorch, with padding and batch norm."""

    def __init__(self, width: int, classes: int, bilinear: bool) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            layers = []
            for n in inputs, outputs:
                layers += nn.Conv2d(n, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(*layers)

        widths = [width << level for level in range(5)]
        self.down = nn.ModuleList(map(pair, [3, *widths], widths))
        self.grow = nn.ModuleList(
            nn.UpsamplingBilinear2d(scale_factor=2) if bilinear else nn.ConvTranspose2d(2 * n, n, 2, 2)
            for n in widths[3::-1]
        )
        self.up = nn.ModuleList(pair((3 if bilinear else 2) * n, n) for n in widths[3::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def smp(architecture: str, encoder: str, classes: int) -> nn.Module:
    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # built for another torch; its compiled operators are not needed here
        for name in "nms", "qnms":
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor"
            )
    import segmentation_models_pytorch

    return segmentation_models_pytorch.create_model(architecture, encoder, None, classes=classes)


def nnunet(axes: int, widths: tuple[int, ...], classes: int, blocks: tuple[int, ...] = ()) -> nn.Module:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet

    stages, conv = len(widths), {2: nn.Conv2d, 3: nn.Conv3d}[axes]
    return (ResidualEncoderUNet if blocks else PlainConvUNet)(
        *(1, stages, widths, conv, 3, (1, *[2] * (stages - 1)), blocks or 2, classes, 1 if blocks else 2),
        conv_bias=True,
        norm_op={2: nn.InstanceNorm2d, 3: nn.InstanceNorm3d}[axes],
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def monai(name: str, *arguments: object, **options: object) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(*arguments, **options)


FLAT, VOLUME = (512, 512), (128, 128, 128)
ZOO = {
    "classic": Entry(lambda: Classic(64, 2, bilinear=False), 3, FLAT),
    "classic_bilinear": Entry(lambda: Classic(32, 1, bilinear=True), 3, FLAT),
    "resnet34": Entry(lambda: smp("unet", "resnet34", 1), 3, FLAT),
    "resnet50": Entry(lambda: smp("unet", "resnet50", 5), 3, FLAT),
    "efficientnet_b0": Entry(lambda: smp("unet", "efficientnet-b0", 1), 3, FLAT),
    "unetplusplus": Entry(lambda: smp("unetplusplus", "resnet34", 1), 3, FLAT),
    "nnunet_2d": Entry(lambda: nnunet(2, (32, 64, 128, 256, 512, 512, 512, 512), 4), 1, FLAT),
    "monai_2d": Entry(
        lambda: monai("UNet", 2, 1, 2, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2), 1, FLAT
    ),
    "nnunet_3d": Entry(lambda: nnunet(3, (32, 64, 128, 256, 320, 320), 14), 1, VOLUME),
    "nnunet_3d_residual": Entry(
        lambda: nnunet(3, (32, 64, 128, 256, 320, 320), 3, (1, 3, 4, 6, 6, 6)), 1, VOLUME
    ),
    "monai_3d": Entry(
        lambda: monai("UNet", 3, 1, 2, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2), 1, VOLUME
    ),
    "segresnet_3d": Entry(lambda: monai("SegResNet", 3, 16, 4, 3), 4, VOLUME),
}


def picture(entry: Entry, batch: int = 1, size: tuple[int, ...] | None = None, seed: int = 0) -> torch.Tensor:
    """Smooth blobs with noise, from 0 to 1, channels first."""
    size, random = size or entry.size, torch.Generator().manual_seed(seed)
    coarse = torch.rand(batch, entry.channels, *(max(2, n // 24) for n in size), generator=random)
    smooth = functional.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=random)


@torch.no_grad()
def build(entry: Entry) -> nn.Module:
    """The network, with batch norms that fit its activations, so that half of each ReLU is zero."""
    torch.manual_seed(0)
    network = entry.create()
    norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    network.eval()
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
        norm.weight.uniform_(0.3, 0.7)
    if norms:
        network(picture(entry, 2))
    return network.eval()


def export(entry: Entry, network: nn.Module, path: Path, size: tuple[int, ...] | None = None) -> None:
    torch.onnx.export(
        network, (picture(entry, size=size),), path, input_names=["x"], dynamo=False, opset_version=17
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or ZOO:
        export(ZOO[name], build(ZOO[name]), folder / f"{name}.onnx")
