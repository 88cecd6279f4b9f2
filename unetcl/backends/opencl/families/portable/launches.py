"""The launches of each portable method."""

from collections.abc import Callable
from math import prod
from typing import Any

from unetcl.backends.opencl.families.portable import capacity as limits
from unetcl.backends.opencl.families.portable import packing
from unetcl.backends.opencl.families.portable.packing import SLAB
from unetcl.backends.opencl.families.portable.tilings import Choice, Depthwise, Direct, Fused, Method, Product
from unetcl.backends.opencl.planning.layout import PLANAR, Layout
from unetcl.backends.opencl.planning.plain import activation_argument
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program
from unetcl.graph import Window, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, ceil_div

_TRANSFORM_ITEMS = 64


def _activation(op: ops.Activation | None) -> tuple[int, Array]:
    """The CURVE macro and the kernels' argument. Those that are only a slope share one program."""
    if op and op.kind not in ("relu", "leaky_relu"):
        argument = activation_argument(op)
        return argument.item()[0], argument
    slope = 1.0 if op is None else 0.0 if op.kind == "relu" else op.alpha
    return 0, activation_argument(ops.Activation("leaky_relu", slope))


class Launcher:
    """Adds one block to a plan."""

    def __init__(self, block: ConvBlock, choice: Choice, plan: Plan, layout: Layout) -> None:
        self.block, self.choice, self.plan, self.layout = block, choice, plan, layout
        self.macros = {name.upper(): value for name, value in choice.tiling._asdict().items()}
        self.window = plan.windows.get(block.output) or Window.whole(block.shape)
        self.sources: list[Any] = []  # SOURCE_ARGUMENTS in block.cl
        for source, _ in packing.ordered_sources(block):
            tensor, (batch, channels, height, width) = plan.input(source.name, layout), source.shape
            self.sources += (
                tensor,
                (channels, source.upsampled, batch * height * width, height, width, *tensor.window),
            )
        if len(block.sources) == 1:
            self.sources += self.sources[0], (0,) * len(self.sources[1])
        self.curve, activation = _activation(block.activation)
        self.epilogue = (  # EPILOGUE_ARGUMENTS
            self._constant(packing.epilogue_terms),
            activation,
            plan.input(block.residual, layout) if block.residual else None,
            None if block.head else plan.output(block.output, layout),
            plan.output(block.pool, layout) if block.pool else None,
            block.shape,
        )

    def emit(self) -> None:
        match self.choice.tiling:
            case Product() as tiling if self.choice.method == Method.STAGED:
                self._staged(tiling)
            case Product() as tiling:
                self._general(tiling)
            case Direct() as tiling:
                self._direct(tiling)
            case Fused() as tiling:
                self._fused(tiling)
            case Depthwise() as tiling:
                self._depthwise(tiling)

    def _constant(self, pack: Callable[..., Array], *options: int) -> Constant:
        return packing.constant(self.block, pack, *options)

    def _program(self, name: str, **macros: int) -> Program:
        return Program.of(f"portable/{name}.cl", **self.layout.defines, CURVE=self.curve, **macros)

    def _grid(self, height: int, width: int) -> tuple[tuple[int, ...], int]:
        """The Grid of such cells that covers the output's window, and its cells in the whole batch."""
        top, left = self.window.top // 4 * 4, self.window.left // 4 * 4  # tiles lie as in the whole image
        rows, columns = ceil_div(self.window.bottom - top, height), ceil_div(self.window.right - left, width)
        return (top, left, rows, columns), self.block.shape.batch * rows * columns

    def _launch_groups(self, file: str, kernel: str, groups: int, products: int, *args: Any) -> None:
        """Work-groups of so many products each, in as many launches as keep each one short."""
        program, items = self._program(file, **self.macros), self.choice.tiling.items
        step = _even_step(groups, limits.launch_products(self.plan.hardware) // max(products, 1))
        for first in range(0, groups, step):
            count = min(step, groups - first)
            self.plan.launch(
                program, kernel, count * items, items, first, *self.sources, *args, *self.epilogue
            )

    def _direct(self, tiling: Direct) -> None:
        grid, cells = self._grid(tiling.group_height, tiling.group_width)
        groups = cells * ceil_div(self.block.shape.channels, SLAB)
        products = tiling.group_height * tiling.group_width * SLAB * 9 * packing.padded_inputs(self.block, 4)
        self._launch_groups(
            "direct", "conv_direct", groups, products, self._constant(packing.direct_weights), grid
        )

    def _fused(self, tiling: Fused) -> None:
        grid, cells = self._grid(16, 16)
        groups = cells * ceil_div(self.block.shape.channels, SLAB)
        products = 16 * 36 * SLAB * packing.padded_inputs(self.block, 8)
        weights = self._constant(packing.fused_weights, tiling.item_quads)
        head_args: tuple[Any, ...] = None, 0, None
        if head := self.block.head:
            logits = self.plan.output(head.output, PLANAR)
            head_args = packing.constant(head, packing.head_weights), head.shape.channels, logits
        self._launch_groups("winograd_fused", "winograd_fused", groups, products, weights, grid, *head_args)

    def _staged(self, tiling: Product) -> None:
        block, plan, tile = self.block, self.plan, self.choice.tile
        grid, total = self._grid(tile, tile)
        points, slabs = (tile + 2) ** 2, ceil_div(block.shape.channels, SLAB)
        inputs, upsampled = (
            packing.padded_inputs(block, SLAB),
            packing.padded_inputs(block, SLAB, upsampled_only=True),
        )
        most = min(
            limits.scratch_bytes(plan.hardware) // (4 * points * (inputs + slabs * SLAB)),
            limits.launch_products(plan.hardware) // (points * inputs * slabs * SLAB),
        )
        step = _even_step(total, most)
        spread, products = Memory(4 * points * inputs * step), Memory(4 * points * slabs * SLAB * step)
        weights = self._constant(packing.staged_weights, tile)
        transforms = self._program("winograd_transforms", TILE=tile)
        product = Program.of("portable/winograd_product.cl", **Layout(8).defines, **self.macros)
        group = min(_TRANSFORM_ITEMS, plan.hardware.max_group_size), 1
        for first in range(0, total, step):
            tiles = min(step, total - first)
            args = *self.sources, block.shape.batch, grid, first, tiles, spread
            plan.launch(transforms, "winograd_spread", (8 * tiles, inputs // 8), group, *args)
            size = (
                ceil_div(slabs * SLAB, tiling.group_outputs) * tiling.items,
                ceil_div(tiles, tiling.group_rows),
                points,
            )
            args = spread, tiles, inputs, upsampled, (tile + 1) ** 2, weights, slabs, products
            plan.launch(product, "winograd_product", size, (tiling.items, 1, 1), *args)
            args = products, grid, first, tiles, *self.epilogue
            plan.launch(
                transforms,
                "winograd_collect",
                (8 * tiles, self.layout.blocks(block.shape.channels)),
                group,
                *args,
            )

    def _general(self, tiling: Product) -> None:
        block, splits = self.block, self.choice.splits
        rows, columns, phases = packing.general_grid(block)
        reading = (*block.conv.stride, *block.pads[:2]) if isinstance(block.conv, ops.Conv) else (1, 1, 0, 0)
        slices = ceil_div(block.shape.channels, tiling.group_outputs)
        groups = (
            ceil_div(block.shape.batch * rows * columns, tiling.group_rows) * splits * prod(phases) * slices
        )
        steps = int(packing.general_bounds(block)[-1])
        products = tiling.group_rows * tiling.group_outputs * 4 * steps // (splits * prod(phases))
        partial = Memory(splits * Layout(8).nbytes(block.shape)) if splits > 1 else None
        tables = map(self._constant, (packing.general_weights, packing.general_steps, packing.general_bounds))
        geometry = rows, columns, *reading, *phases
        self._launch_groups("general", "conv_general", groups, products, *tables, geometry, splits, partial)
        if partial:
            program, quads = self._program("general", **self.macros), 2 * self.layout.vectors(block.shape)
            self.plan.launch_each(program, "add_splits", quads, partial, splits, *self.epilogue)

    def _depthwise(self, tiling: Depthwise) -> None:
        block = self.block
        strips = block.shape._replace(height=ceil_div(block.shape.height, tiling.item_rows))
        groups = ceil_div(2 * self.layout.vectors(strips), tiling.items)
        # Each product waits for a load of its own, and takes as long as 16 in the other kernels.
        products = 16 * tiling.items * tiling.item_rows * 4 * prod(block.kernel)
        sliding = *block.kernel, *block.conv.stride, *block.conv.dilation, *block.pads[:2]
        weights = self._constant(packing.depthwise_weights)
        self._launch_groups("depthwise", "conv_depthwise", groups, products, weights, sliding)


def _even_step(total: int, most: int) -> int:
    """The size of the fewest equal parts that hold at most `most` each, or else 1."""
    return ceil_div(total, ceil_div(total, max(most, 1)))
