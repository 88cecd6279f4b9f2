"""Turns a graph into a plan: the layer path, the tuned path, or one node alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.backends.engine import Precision, RunSpec
from unetcl.backends.opencl.planning import fused, plain
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout, pad_axis
from unetcl.backends.opencl.planning.plan import Export, Memory, Pixels, Plan, Program, Table, Tensor
from unetcl.graph import Graph, Node, Shape, Window, ops
from unetcl.graph.blocks import ConvBlock, Step, written
from unetcl.graph.fusion import fuse
from unetcl.graph.passes import drop_unused, simplify
from unetcl.graph.placement import placed
from unetcl.graph.shape import ceil_div
from unetcl.graph.windows import needed_windows

PIXEL_TYPES = (np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32))
_FUSIONS_KEPT = 64
RESULT_HEADER = 64  # bytes before the result; the first word is set if any value was not finite


class Planner:
    def __init__(
        self, graph: Graph, hardware: Hardware, precision: Precision, families: Sequence[Family]
    ) -> None:
        self.graph, self.hardware, self.families = graph, hardware, families
        self.simplified = simplify(graph)
        self.layout = families[0].layout(self.simplified) if families else Layout(8, precision == "fp16")
        self._fused: dict[tuple[Any, ...], list[tuple[Step, Family | None]]] = {}

    def steps(self, shapes: dict[str, Shape], graph: Graph | None = None) -> list[tuple[Step, Family | None]]:
        """The tuned path's steps, each with its family; None stands for the plain kernels."""
        takers = [family.takes for family in self.families]
        steps = fuse(graph or self.simplified, shapes, takers, [*takers, fused.takes])
        return [(step, self._family(step)) for step in steps]

    def _family(self, step: Step) -> Family | None:
        return None if isinstance(step, Node) else next((f for f in self.families if f.takes(step)), None)

    def tuned(self, pixels: tuple[int, ...], dtype: Any, job: RunSpec, *, stepwise: bool = False) -> Plan:
        """From N×H×W×C pixels to the job's result. `stepwise` leaves every step's output to be read."""
        graph = placed(self.simplified, job.place)
        shapes = graph.shapes(job.input_shape(pixels))
        windows = needed_windows(graph, shapes, job.window) if job.window else {}
        plan = Plan(self.hardware, self.layout, shapes, windows)
        batch, channels = shapes[graph.outputs[0]][:2]
        window = job.window or Window.whole(shapes[graph.outputs[0]])
        count = batch * window.height * window.width
        mask_bytes = ceil_div(count, 8) if _mask_in_bits(plan, channels) else count
        plan.result = Memory(RESULT_HEADER + (4 * channels * count if job.threshold is None else mask_bytes))
        _import_pixels(plan, pixels, np.dtype(dtype), job)

        last = graph[graph.outputs[0]]
        # The export applies a final sigmoid itself, so that a head can end on its logits.
        sigmoid = isinstance(last.op, ops.Activation) and last.op.kind == "sigmoid" and not stepwise
        output = last.inputs[0] if sigmoid else last.name
        if (
            key := (shapes[graph.input], job.place, output)
        ) not in self._fused:  # many sizes are padded to one
            if len(self._fused) >= _FUSIONS_KEPT:
                del self._fused[next(iter(self._fused))]
            self._fused[key] = self.steps(shapes, drop_unused(replace(graph, outputs=(output,))))
        for step, family in self._fused[key]:
            _emit(plan, step, family)
        plan.layer, plan.family = last.name, "plain"
        _export(plan, Export(plan.input(output), window, sigmoid, job.threshold))
        for family in self.families:
            family.finish(plan, stepwise)
        return plan

    def layers(self, shape: Shape) -> Plan:
        """Every node by its plain kernel, from an input that the host packs."""
        return self._plain(self.graph.nodes[1:], self.graph.shapes(shape), [self.graph.input])

    def single(self, node: Node, inputs: Sequence[Shape]) -> Plan:
        """One node by its plain kernel, from its distinct inputs in order."""
        shapes = dict(zip(node.inputs, inputs, strict=True))
        return self._plain([node], {**shapes, node.name: node.op.output_shape(*inputs)}, list(shapes))

    def block(self, block: ConvBlock, family: Family, shapes: dict[str, Shape]) -> Plan:
        """One fused block by its family's kernels, from its `tensors` in order."""
        plan = self._plain([], shapes, list(block.tensors))
        for scaling in block.scalings:
            _emit(plan, scaling, self._family(scaling))
        _emit(plan, block, family)
        family.finish(plan, True)
        return plan

    def _plain(self, nodes: Sequence[Node], shapes: dict[str, Shape], inputs: list[str]) -> Plan:
        plan = Plan(self.hardware, self.layout, shapes, {})
        plan.inputs = [plan.output(name).memory for name in inputs]
        plan.ready = dict.fromkeys(inputs, 0)
        for node in nodes:
            _emit(plan, node, None)
        return plan


def _emit(plan: Plan, step: Step, family: Family | None) -> None:
    plan.layer, plan.family = step.name, family.name if family else "plain"
    if isinstance(step, Node):
        plain.emit(step, plan)
    elif isinstance(step, ConvBlock):
        assert family
        family.emit(step, plan)
    else:
        (family.emit_map if family else fused.emit)(step, plan)
    for name in written(step):
        plan.ready[name] = len(plan.launches)


def _import_pixels(plan: Plan, shape: tuple[int, ...], dtype: np.dtype[Any], job: RunSpec) -> None:
    _, height, width, channels = shape
    plan.inputs = [pixels := Memory(int(np.prod(shape)) * dtype.itemsize)]
    scaling = np.array(
        [np.broadcast_to(job.scale or 1, channels), np.broadcast_to(job.shift or 0, channels)], np.float32
    )
    plan.pixels = Pixels(pixels, shape, dtype, job.pads, scaling)

    def importer(name: str, layout: Layout) -> Tensor:
        out = plan.allocate(name, layout)
        table = Table(pad_axis(scaling, 1, layout.lanes).reshape(2, -1, layout.lanes).transpose(1, 0, 2))
        args = (
            pixels,
            PIXEL_TYPES.index(dtype),
            height,
            width,
            *job.pads[:2],
            table,
            plan.result,
            out,
            out.shape,
        )
        program = Program.of("layers/import.cl", **layout.defines)
        plan.launch_each(program, "import_pixels", layout.vectors(out.shape), *args)
        return out

    plan.importer = importer


def _mask_in_bits(plan: Plan, channels: int) -> bool:
    """Bits shorten a download. A processor has none, and its own export writes bytes."""
    return channels == 1 and plan.hardware.kind == "gpu"


def _export(plan: Plan, export: Export) -> None:
    source, window, sigmoid, threshold = plan.export = export
    count = source.shape.batch * window.height * window.width
    mask = 0 if threshold is None else 1 + _mask_in_bits(plan, source.shape.channels)  # see export.cl
    args = source, source.shape, window, int(sigmoid), mask, float(threshold or 0), plan.result
    plan.launch_each(Program.of("layers/export.cl", **source.layout.defines), "export_result", count, *args)
