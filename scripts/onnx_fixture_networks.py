"""The PyTorch networks that make_onnx_fixtures.py exports, written in the styles that are met in the wild."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def double_conv(inputs: int, outputs: int, padding: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=padding),
        nn.LeakyReLU(0.1),
    )


class Plain(nn.Module):
    """Pads each upsampled tensor to its skip connection's size."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([double_conv(3, 4), double_conv(4, 6), double_conv(6, 6)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(6, 6, 2, 2), nn.UpsamplingBilinear2d(scale_factor=2)])
        self.up = nn.ModuleList([double_conv(12, 4), double_conv(8, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def join(self, x: Tensor, skip: Tensor) -> Tensor:
        rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
        x = functional.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        return torch.cat([skip, x], 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(self.join(grow(x), skips.pop()))
        return self.head(x)


class Valid(Plain):
    """Unpadded convolutions, with each skip connection cropped to its centre."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([double_conv(3, 4, 0), double_conv(4, 6, 0), double_conv(6, 6, 0)])
        self.up = nn.ModuleList([double_conv(12, 4, 0), double_conv(8, 4, 0)])

    def join(self, x: Tensor, skip: Tensor) -> Tensor:
        height, width = x.shape[2:]
        top, left = (skip.shape[2] - height) // 2, (skip.shape[3] - width) // 2
        return torch.cat([skip[:, :, top : top + height, left : left + width], x], 1)


class Residual(nn.Module):
    """Group norm, squeeze-and-excitation, the smooth activations and a flattened output."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3, padding=1, padding_mode="reflect")
        self.body = nn.Sequential(nn.GroupNorm(2, 6), nn.GELU(), nn.Conv2d(6, 6, 3, padding=2, dilation=2))
        self.down = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1, groups=2), nn.SiLU(), nn.Dropout2d())
        self.excite = nn.Sequential(
            nn.Linear(8, 3, bias=False), nn.ReLU6(), nn.Linear(3, 8), nn.Hardsigmoid()
        )
        self.up = nn.Sequential(
            nn.GELU("tanh"), nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1), nn.Mish(), nn.Hardswish()
        )
        self.head = nn.Conv2d(6, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skip = x + self.body(x)
        x = self.down(skip)
        batch, channels = x.shape[:2]
        squeezed = functional.adaptive_avg_pool2d(x, 1).view(batch, channels)
        x = x * self.excite(squeezed).view(batch, channels, 1, 1).expand_as(x)
        return self.head(self.up(x) + skip).permute(0, 2, 3, 1).reshape(batch, -1, 3).softmax(-1)


class Attention(nn.Module):
    """Attention gates over space and channels, resizing to the skip's size, and two outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = double_conv(3, 4), double_conv(4, 6), double_conv(10, 4)
        self.key, self.query = nn.Conv2d(4, 3, 1), nn.Conv2d(6, 3, 1)
        self.gate = nn.Sequential(nn.PReLU(3), nn.Conv2d(3, 1, 1), nn.Sigmoid())
        self.spatial, self.channel = nn.Conv2d(2, 1, 3, padding=1), nn.Linear(4, 4)
        self.head, self.side = nn.Conv2d(4, 1, 1), nn.Conv2d(6, 2, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        skip = self.first(image)
        low = self.second(functional.avg_pool2d(skip, 3, 2, 1))
        x = functional.interpolate(low, skip.shape[2:], mode="bilinear")
        x = self.last(torch.cat([skip * self.gate(self.key(skip) + self.query(x)), x], 1))
        x = x * self.channel(x.mean((2, 3))).sigmoid()[:, :, None, None]
        x = x * self.spatial(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()
        return self.head(x).sigmoid(), functional.interpolate(self.side(low), image.shape[2:]).softmax(1)


def _create(name: str) -> nn.Module:
    if name.startswith("smp"):
        import segmentation_models_pytorch as smp

        encoder, attention = ("resnet18", "scse") if name == "smp_resnet" else ("efficientnet-b0", None)
        return smp.Unet(encoder, encoder_weights=None, decoder_attention_type=attention)
    if name == "monai":
        from monai.networks.nets import UNet

        return UNet(2, 3, 2, channels=(4, 6, 8), strides=(2, 2), num_res_units=2)
    if name == "nnunet":
        from dynamic_network_architectures.architectures.unet import PlainConvUNet

        return PlainConvUNet(
            *(3, 3, (4, 6, 8), nn.Conv2d, 3, (1, 2, 2), 2, 2, 2),
            conv_bias=True,
            norm_op=nn.InstanceNorm2d,
            norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU,
            deep_supervision=True,
        )
    return {"plain": Plain, "valid": Valid, "residual": Residual, "attention": Attention}[name]()


def build(name: str) -> nn.Module:
    """The network, with weights under which no layer is the identity and no signal fades."""
    torch.manual_seed(0)
    network = _create(name).eval()
    for key, values in network.state_dict().items():
        if values.ndim > 1:
            nn.init.kaiming_normal_(values, a=0.5)
        elif key.endswith(("running_var", "weight")):
            values.uniform_(0.5, 1.2)
        elif values.is_floating_point():
            values.normal_(0, 0.2)
    return network
