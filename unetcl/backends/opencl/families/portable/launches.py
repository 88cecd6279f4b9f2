"""The launches of each portable method."""

from collections.abc import Callable
from math import prod
from typing import Any

from unetcl.backends.opencl.families.portable import capacity, inputs, packing
from unetcl.backends.opencl.families.portable.groups import (
    Choice,
    Depthwise,
    Direct,
    Fused,
    Method,
    Narrow,
    Product,
)
from unetcl.backends.opencl.families.portable.inputs import SLAB, Grouping
from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.layout import PLANAR, Layout
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program
from unetcl.backends.opencl.planning.statistics import Partials, merge_scaling
from unetcl.graph import Window, ops
from unetcl.graph.blocks import ConvBlock, Prologue
from unetcl.graph.shape import Array, ceil_div

_SMALL_GROUP = 64  # work-items, in the transforms and in add_splits
_BUNCHES = 4  # as in narrow.cl
_UNSTAGED_COST = 16  # of a product that waits for a load of its own, in those of the other kernels


class Launcher:
    """Adds one block to a plan."""

    def __init__(self, block: ConvBlock, choice: Choice, plan: Plan, layout: Layout) -> None:
        self.block, self.choice, self.plan, self.layout = block, choice, plan, layout
        self.depth = inputs.depth_of(block)
        self.samples = block.shape.batch // self.depth.outputs
        self.window = plan.windows.get(block.output) or Window.whole(block.shape)
        self.partials: Partials | None = None
        self.group_macros = {name.upper(): value for name, value in choice.group._asdict().items()}
        self.operand_macros = {
            "OPERANDS": 2 if len(block.sources) <= 2 else capacity.MOST_OPERANDS,
            "VOLUMES": bool(block.depth),
        }
        self.operands = self._operand_arguments()

    def emit(self) -> None:
        match self.choice.group:
            case Product() as group if self.choice.method == Method.STAGED:
                self._staged(group)
            case Product() as group:
                self._general(group)
            case Direct() as group:
                self._direct(group)
            case Fused() as group:
                self._fused(group)
            case Depthwise() as group:
                self._depthwise(group)
            case Narrow() as group:
                self._narrow(group)
        if self.block.scaling and self.partials:
            merge_scaling(self.block.scaling, self.partials, self.plan)

    def _prologue_tables(self, prologue: Prologue | None, channels: int) -> tuple[Any, ...]:
        scaling = self.plan.scaling(prologue.scaling) if prologue and prologue.scaling else None
        return scaling, terms.prologue_terms(prologue, channels)

    def _operand_arguments(self) -> list[Any]:
        """OPERAND_ARGUMENTS in operands.cl."""
        args: list[Any] = []
        for source, _ in inputs.ordered_operands(self.block):
            tensor = self.plan.input(source.name, self.layout)
            batch, channels, height, width = source.shape
            extent = channels, source.upsampled, batch * height * width, height, width, *tensor.window
            args += tensor, *self._prologue_tables(source.prologue, channels), extent
        absent = [None, None, None, (0,) * len(extent)]
        args += absent * (self.operand_macros["OPERANDS"] - len(self.block.sources))
        return [*args, self.depth, Grouping.of(self.block)]

    def _epilogue(self, parts: int) -> tuple[Any, ...]:
        """EPILOGUE_ARGUMENTS in epilogue.cl, for a kernel that tallies a sample in so many parts."""
        block, plan = self.block, self.plan
        if block.scaling:
            self.partials = Partials.of(self.samples, block.shape.channels, parts)
        return (
            self._constant(packing.epilogue_terms),
            terms.activation_argument(block.activation),
            plan.input(block.residual, self.layout) if block.residual else None,
            *self._prologue_tables(block.residual_prologue, block.shape.channels),
            None if block.head else plan.output(block.output, self.layout),
            plan.output(block.pool, self.layout) if block.pool else None,
            self.partials.memory if self.partials else None,
            self.depth.outputs,
            parts,
            block.shape,
        )

    def _constant(self, pack: Callable[..., Array], *options: int) -> Constant:
        return packing.constant(self.block, pack, *options)

    def _program(self, name: str, **macros: int) -> Program:
        curve, scaled = terms.curve_of(self.block.activation), inputs.is_scaled(self.block)
        return Program.of(f"portable/{name}.cl", **self.layout.defines, CURVE=curve, SCALED=scaled, **macros)

    def _grid(self, height: int, width: int) -> tuple[tuple[int, ...], int]:
        """The Grid of such cells that covers the output's window, and its cells in a sample."""
        top, left = self.window.top // 4 * 4, self.window.left // 4 * 4  # tiles lie as in the whole image
        rows, columns = ceil_div(self.window.bottom - top, height), ceil_div(self.window.right - left, width)
        return (top, left, rows, columns), self.depth.outputs * rows * columns

    def _launch_groups(
        self, file: str, kernel: str, groups: int, products: int, *args: Any, **macros: int
    ) -> None:
        """Work-groups of so many products each, in as many launches as keep each one short."""
        program = self._program(file, **self.group_macros, **self.operand_macros, **macros)
        step = _even_step(groups, capacity.launch_products(self.plan.hardware) // max(products, 1))
        items = self.choice.group.items
        for first in range(0, groups, step):
            size = min(step, groups - first) * items
            self.plan.launch(program, kernel, size, items, first, *self.operands, *args)

    def _direct(self, group: Direct) -> None:
        grid, cells = self._grid(group.group_height, group.group_width)
        groups = self.samples * cells * ceil_div(self.block.shape.channels, SLAB)
        channels, _ = inputs.summed(self.block, 4)
        products = group.group_height * group.group_width * SLAB * 9 * channels
        args = self._constant(packing.direct_weights), channels // 4, grid, *self._epilogue(cells)
        self._launch_groups("direct", "conv_direct", groups, products, *args)

    def _fused(self, group: Fused) -> None:
        grid, cells = self._grid(16, 16)
        groups = self.samples * cells * ceil_div(self.block.shape.channels, group.group_outputs)
        channels, upsampled = inputs.summed(self.block, 8)
        weights = self._constant(packing.fused_weights, group.group_outputs, group.item_quads)
        head_args: tuple[Any, ...] = None, 0, None
        if head := self.block.head:
            logits = self.plan.output(head.output, PLANAR)
            head_args = packing.constant(head, packing.head_weights), head.shape.channels, logits
        args = weights, channels // 8, upsampled // 8, grid, *head_args, *self._epilogue(cells)
        products = 16 * 36 * group.group_outputs * channels
        self._launch_groups("winograd_fused", "winograd_fused", groups, products, *args)

    def _staged(self, group: Product) -> None:
        block, plan, tile = self.block, self.plan, self.choice.tile
        grid, cells = self._grid(tile, tile)
        points, slabs = (tile + 2) ** 2, ceil_div(block.shape.channels, SLAB)
        channels, upsampled = inputs.summed(block, SLAB)
        most = min(
            capacity.scratch_bytes(plan.hardware) // (4 * points * (channels + slabs * SLAB)),
            capacity.launch_products(plan.hardware) // (points * channels * slabs * SLAB),
        )
        step = _even_step(total := self.samples * cells, most)
        spread, products = Memory(4 * points * channels * step), Memory(4 * points * slabs * SLAB * step)
        weights, epilogue = self._constant(packing.staged_weights, tile), self._epilogue(cells)
        transforms = self._program("winograd_transforms", TILE=tile, **self.operand_macros)
        product = Program.of("portable/winograd_product.cl", **Layout(8).defines, **self.group_macros)
        across, blocks = ceil_div(slabs * SLAB, group.group_outputs), self.layout.blocks(block.shape.channels)
        for first in range(0, total, step):
            tiles = min(step, total - first)
            args = *self.operands, block.shape.batch, grid, first, tiles, spread
            plan.launch(transforms, "winograd_spread", (8 * tiles, channels // 8), (_SMALL_GROUP, 1), *args)
            size = across * group.items, ceil_div(tiles, group.group_rows), points
            args = spread, tiles, channels, upsampled, (tile + 1) ** 2, weights, slabs, products
            plan.launch(product, "winograd_product", size, (group.items, 1, 1), *args)
            args = products, grid, first, tiles, *epilogue
            plan.launch(transforms, "winograd_collect", (8 * tiles, blocks), (_SMALL_GROUP, 1), *args)

    def _steps(self) -> tuple[tuple[Any, ...], int]:
        """STEP_ARGUMENTS in steps.cl, and the inputs that a pass sums on average."""
        block, depth, joined = self.block, self.depth, self.choice.joined
        reading: tuple[int, ...] = 1, 1, 1, 0, 0, 0
        if isinstance(block.conv, ops.Conv):
            reading = depth.stride, *block.conv.stride, depth.pad, *block.pads[:2]
        bounds = packing.general_bounds(block, joined)
        passes, steps = len(bounds) - 1, int(bounds[-1, 0])
        packers = packing.general_weights, packing.general_steps, packing.general_bounds
        geometry = *inputs.phase_grid(block), *reading, *inputs.phases(block), passes
        tables = (self._constant(pack, joined) for pack in packers)
        return (*tables, steps, geometry), 4 * steps // passes

    def _narrow(self, group: Narrow) -> None:
        (steps, summed), groups = self._steps(), inputs.narrow_groups(self.block, group)
        products, epilogue = (
            _UNSTAGED_COST * group.group_rows * 8 * summed,
            self._epilogue(_BUNCHES * groups[1]),
        )
        self._launch_groups("narrow", "conv_narrow", prod(groups), products, *steps, *epilogue)

    def _general(self, group: Product) -> None:
        block, splits, (steps, summed) = self.block, self.choice.splits, self._steps()
        groups = splits * prod(inputs.product_groups(block, group, self.choice.joined))
        products = group.group_rows * group.group_outputs * summed // splits
        split_sums = Memory(splits * Layout(8).nbytes(block.shape)) if splits > 1 else None
        parts = ceil_div(prod(inputs.phase_grid(block)), group.group_rows) * prod(inputs.phases(block))
        if split_sums:
            parts = ceil_div(self.depth.outputs * prod(block.shape.size), _SMALL_GROUP // 2)
        epilogue = self._epilogue(parts)
        self._launch_groups(
            "general", "conv_general", groups, products, *steps, splits, split_sums, *epilogue
        )
        if split_sums:
            size = self.layout.blocks(block.shape.channels) * self.samples * parts * _SMALL_GROUP
            program = self._program("add_splits")
            self.plan.launch(program, "add_splits", size, _SMALL_GROUP, split_sums, splits, *epilogue)

    def _depthwise(self, group: Depthwise) -> None:
        block, conv = self.block, self.block.conv
        strips = self.depth.outputs * ceil_div(block.shape.height, group.item_rows) * block.shape.width
        parts = ceil_div(2 * strips, group.items)
        groups = self.layout.blocks(block.shape.channels) * self.samples * parts
        products = _UNSTAGED_COST * group.items * group.item_rows * 4 * self.depth.taps * prod(block.kernel)
        sliding = *block.kernel, *conv.stride, *conv.dilation, *block.pads[:2]
        args = self._constant(packing.depthwise_weights), sliding, *self._epilogue(parts)
        rows = {"KERNEL_ROWS": block.kernel[0], "STRIDE_Y": conv.stride[0], "DILATION_Y": conv.dilation[0]}
        has_prologue = bool(block.sources[0].prologue)
        self._launch_groups(
            "depthwise", "conv_depthwise", groups, products, *args, **rows, PROLOGUE=has_prologue
        )


def _even_step(total: int, most: int) -> int:
    """The size of the fewest equal parts that hold at most `most` each, or else 1."""
    return ceil_div(total, ceil_div(total, max(most, 1)))
