"""Turns a graph into a plan: the layer path, the tuned path, or one node alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.backends.engine import Precision, RunSpec
from unetcl.backends.opencl.planning import fused, plain, transfers
from unetcl.backends.opencl.planning.family import Family
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Plan
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.blocks import ConvBlock, Step, scaling_written, scalings_read, written
from unetcl.graph.fusion import fuse
from unetcl.graph.passes import drop_identities, drop_unused, project_before_upsampling, simplify
from unetcl.graph.placement import placed
from unetcl.graph.windows import needed_windows

Section = list[tuple[Step, Family | None]]  # None stands for the plain kernels
_FUSIONS_KEPT = 64


class Planner:
    def __init__(
        self, graph: Graph, hardware: Hardware, precision: Precision, families: Sequence[Family]
    ) -> None:
        self.graph, self.hardware, self.families = graph, hardware, families
        self.simplified = project_before_upsampling(simplify(graph))
        self.layout = families[0].layout(self.simplified) if families else Layout(8, precision == "fp16")
        self._fused: dict[tuple[Any, ...], Section] = {}

    def steps(self, shapes: dict[str, Shape], graph: Graph | None = None) -> Section:
        """The tuned path's steps, each with its family."""
        graph = graph or self.simplified
        if not all(node.name in shapes for node in graph):  # simplifying has added tensors
            shapes = graph.shapes(shapes[graph.input])
        graph = drop_identities(graph, shapes)
        if self.families and self.families[0].all_or_nothing:
            steps = _shared_out(graph, shapes, self.families[:1])
            if len(self.families) == 1 or _all_taken(graph, steps):
                return steps
        return _shared_out(graph, shapes, [family for family in self.families if not family.all_or_nothing])

    def tuned(self, pixels: tuple[int, ...], dtype: Any, job: RunSpec, *, stepwise: bool = False) -> Plan:
        """From the caller's pixels to the job's result. `stepwise` leaves every step's output to be read."""
        graph = placed(self.simplified, job.place)
        shapes = graph.shapes(job.input_shape(pixels))
        windows = needed_windows(graph, shapes, job.window) if job.window else {}
        plan = Plan(self.hardware, self.layout, shapes, windows)
        last = graph[graph.outputs[0]]
        plan.result = transfers.result_memory(plan, shapes[last.name], job)
        transfers.import_pixels(plan, pixels, np.dtype(dtype), job)
        # The export applies a final sigmoid itself, so that a head can end on its logits.
        sigmoid = isinstance(last.op, ops.Activation) and last.op.kind == "sigmoid" and not stepwise
        # A softmax does not change which class is the best.
        ranks = (
            isinstance(last.op, ops.Softmax) and job.threshold is not None and shapes[last.name].channels > 1
        )
        output = last.inputs[0] if sigmoid or ranks else last.name
        key = shapes[graph.input], job.place, output  # many sizes are padded to one
        if key not in self._fused:
            if len(self._fused) >= _FUSIONS_KEPT:
                del self._fused[next(iter(self._fused))]
            self._fused[key] = self.steps(shapes, drop_unused(replace(graph, outputs=(output,))))
        for step, family in self._fused[key]:
            _emit(plan, step, family)
        plan.ready = {name: ready for name, ready in plan.ready.items() if name in self.graph}
        plan.layer, plan.family = last.name, "plain"
        transfers.export_result(plan, output, sigmoid, job)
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

    def section(self, steps: Section, shapes: dict[str, Shape]) -> tuple[Plan, list[str]]:
        """Some of the tuned path's steps alone, and the tensors that the host packs for them, in order."""
        whole: Section = []
        for step, family in steps:
            known = [scaling_written(each) for each, _ in whole]
            whole += [
                (each, _family(each, self.families)) for each in scalings_read(step) if each not in known
            ]
            whole.append((step, family))
        inner = {name for step, _ in whole for name in written(step)}
        inputs = list(dict.fromkeys(name for step, _ in whole for name in step.inputs if name not in inner))
        plan = self._plain([], shapes, inputs)
        for step, family in whole:
            _emit(plan, step, family)
        for family in self.families:
            family.finish(plan, True)
        return plan, inputs

    def _plain(self, nodes: Sequence[Node], shapes: dict[str, Shape], inputs: list[str]) -> Plan:
        plan = Plan(self.hardware, self.layout, shapes, {})
        plan.inputs = [plan.output(name).memory for name in inputs]
        plan.ready = dict.fromkeys(inputs, 0)
        for node in nodes:
            _emit(plan, node, None)
        return plan


def _shared_out(graph: Graph, shapes: dict[str, Shape], families: Sequence[Family]) -> Section:
    families = [family.for_graph(graph) for family in families]
    takers = [family.takes for family in families]
    return [(step, _family(step, families)) for step in fuse(graph, shapes, takers, [*takers, fused.takes])]


def _family(step: Step, families: Sequence[Family]) -> Family | None:
    return None if isinstance(step, Node) else next((f for f in families if f.takes(step)), None)


def _all_taken(graph: Graph, steps: Section) -> bool:
    """But for a final sigmoid or softmax."""
    if steps and isinstance(graph[steps[-1][0].name].op, ops.Activation | ops.Softmax):
        steps = steps[:-1] or steps
    return all(family for _, family in steps)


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
