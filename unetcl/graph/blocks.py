"""The steps that fusion makes: each is what one tuned kernel can compute in one pass over memory.

Shapes here have four fields: the slices of volumes lie in the batch. A sample is one image or one volume.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from unetcl.graph import ops
from unetcl.graph.graph import Node
from unetcl.graph.outliers import is_clip
from unetcl.graph.shape import Array, Shape

# What a block may have beyond the basics. A kernel family is offered only what it lists.
Feature = Literal["deepened", "depth", "prelu", "prologue", "residual prologue", "scaling", "shortcut"]
Nonlinearity = ops.Activation | ops.PRelu


class Dense(NamedTuple):
    """A 1×1 convolution of a single pixel."""

    weights: Array  # [out][in]
    bias: Array
    activation: ops.Activation | None


@dataclass(frozen=True, eq=False)
class Scaling:
    """A scale and a shift for each sample and channel, from the statistics of a tensor.

    With `norm` they are what that group norm does. Otherwise this is a squeeze-excite gate: the scale is what
    `dense` makes of the channels' means, and the shift is zero.
    """

    name: str  # of the norm, or of the gate's last node
    source: str
    shape: Shape  # of the source
    slices: int  # in a sample
    norm: ops.GroupNorm | None = None
    dense: tuple[Dense, ...] = ()

    @property
    def samples(self) -> int:
        return self.shape.batch // self.slices

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Prologue:
    """activation(affine(scaling(x))), applied to a tensor as it is read. Padding stays zero."""

    key: tuple[object, ...]  # with the graph's fingerprint, identifies the constants here
    scaling: Scaling | None = None
    affine: ops.Affine | None = None
    activation: Nonlinearity | None = None


class Operand(NamedTuple):
    name: str
    shape: Shape  # as stored, before any upsampling
    upsampled: bool  # read through a nearest 2× upsample
    rectified: bool = False  # after any prologue it is a ReLU's output, so that many of its values are zero
    prologue: Prologue | None = None
    clipped: bool = False  # every way to it from the input passes a clip, so it has no outliers of the image
    deepened: bool = False  # the upsample doubles the slices too


class Depth(NamedTuple):
    """Output slice z of a convolution reads input slice z * stride + tap * dilation - pad, or zeros outside
    the volume. In a transposed one, input slice z adds to that output slice."""

    taps: int
    stride: int
    dilation: int
    pad: int
    inputs: int  # slices in a volume
    outputs: int


def _scalings(*prologues: Prologue | None) -> tuple[Scaling, ...]:
    return tuple(dict.fromkeys(each.scaling for each in prologues if each and each.scaling))


@dataclass(frozen=True, eq=False)
class ConvBlock:
    """output = after(activation(folded(conv(concat(sources))) + residual)).

    Weights are folded only on request, so that a run whose packed weights are cached never reads them.
    """

    nodes: tuple[str, ...]  # the convolution, then each node of its epilogue
    conv: ops.Conv | ops.ConvTranspose  # in a volume: its rows and columns alone
    sources: tuple[Operand, ...]
    input_shape: Shape  # of the joined sources
    shape: Shape
    folded: tuple[ops.Affine, ...] = ()
    residual: str | None = None  # a tensor of the output's shape, or the shortcut's source
    activation: ops.Activation | None = None
    after: ops.Affine | None = None  # a batch norm behind an activation does not fold
    pool: str | None = None  # also write this: the 2×2 max pool of the output, whose size is even
    head: "ConvBlock | None" = None  # write only this: a 1×1 convolution of the output, with no epilogue
    prelu: ops.PRelu | None = None  # in place of `activation`
    residual_prologue: Prologue | None = None
    shortcut: "ConvBlock | None" = None  # a convolution with no epilogue, which the residual passes first
    scaling: Scaling | None = None  # also compute this, from the output. There is then no pool or head.
    depth: Depth | None = None
    volume_weights: Array | None = None  # with a depth
    before_clip: bool = False  # its pixels reach a clip that a convolution follows

    @property
    def name(self) -> str:
        return self.nodes[0]

    @property
    def output(self) -> str:
        return self.nodes[-1]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*(source.name for source in self.sources), *([self.residual] if self.residual else []))

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.head.output,) if self.head else (self.output, *([self.pool] if self.pool else []))

    @property
    def scalings(self) -> tuple[Scaling, ...]:
        """Those that it reads."""
        return _scalings(*(source.prologue for source in self.sources), self.residual_prologue)

    @property
    def tensors(self) -> tuple[str, ...]:
        """What it takes to compute this block alone: its distinct inputs, and the sources of its scalings."""
        return tuple(dict.fromkeys([*self.inputs, *(scaling.source for scaling in self.scalings)]))

    @property
    def features(self) -> set[Feature]:
        parts: dict[Feature, object] = {
            "deepened": any(source.deepened for source in self.sources),
            "depth": self.depth,
            "prelu": self.prelu,
            "prologue": any(source.prologue for source in self.sources),
            "residual prologue": self.residual_prologue,
            "scaling": self.scaling,
            "shortcut": self.shortcut,
        }
        return {feature for feature, present in parts.items() if present}

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.conv.weights.shape[2:]

    @property
    def pads(self) -> ops.Pads:
        """A convolution's padding, or a transposed one's crop."""
        return self.conv.pads(self.input_shape) if isinstance(self.conv, ops.Conv) else self.conv.crop

    @property
    def is_same_3x3(self) -> bool:
        """Whether this is the U-Net's usual convolution: dense, 3×3, and keeping the size."""
        return is_dense(self.conv, (3, 3)) and self.pads == (1, 1, 1, 1)

    @property
    def loses_outliers(self) -> bool:
        """Whether it reads values that no clip has bounded yet, and one bounds its results."""
        clipped = self.before_clip or is_clip(self.activation)
        return clipped and not all(source.clipped for source in self.sources)

    def weights(self) -> Array:
        """[out][in / groups][depth taps, in a volume][rows][columns]"""
        weights = self.conv.weights if self.volume_weights is None else self.volume_weights
        for affine in self.folded:
            weights = weights * affine.scale.reshape(-1, *[1] * (weights.ndim - 1))
        return weights

    def bias(self) -> Array:
        bias = self.conv.bias
        for affine in self.folded:
            bias = bias * affine.scale + affine.shift
        return bias


@dataclass(frozen=True, eq=False)
class MapBlock:
    """output = activation(op(sources)), with no weights across channels. Without an op there is one source.

    A pool or a resize has one source, and acts on rows and columns; a volume's pool also has a `depth`.
    A binary op has two sources, which may be upsampled. An axis of length 1 is repeated, in a volume only
    the channels. A concatenation has any number, all as they are stored.
    """

    node: Node  # that has the op; or else the last
    name: str  # of the output
    op: ops.Binary | ops.Concat | ops.Pool | ops.Resize | None
    sources: tuple[Operand, ...]
    shape: Shape
    slices: int  # in a sample
    activation: Nonlinearity | None = None
    scaling: Scaling | None = None  # also compute this, from the output
    sizes: tuple[Shape, ...] = ()  # of a resize's inputs, for its `taps`
    depth: Depth | None = None  # every window lies within the volume

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def scalings(self) -> tuple[Scaling, ...]:
        """Those that it reads."""
        return _scalings(*(source.prologue for source in self.sources))


Step = ConvBlock | MapBlock | Scaling | Node


def written(step: Step) -> tuple[str, ...]:
    """The graph's tensors that a step leaves in memory."""
    if isinstance(step, Node):
        return (step.name,)
    return () if isinstance(step, Scaling) else step.outputs


def scaling_written(step: Step) -> Scaling | None:
    if isinstance(step, ConvBlock | MapBlock):
        return step.scaling
    return step if isinstance(step, Scaling) else None


def scalings_read(step: Step) -> tuple[Scaling, ...]:
    return step.scalings if isinstance(step, ConvBlock | MapBlock) else ()


def is_dense(op: ops.Op, kernel: tuple[int, ...]) -> bool:
    """Whether this is a convolution of that kernel size with no stride, dilation or groups."""
    if not isinstance(op, ops.Conv):
        return False
    return op.weights.shape[2:] == kernel and {*op.stride, *op.dilation, op.groups} == {1}
