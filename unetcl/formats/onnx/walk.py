"""Visits a model's nodes in order, through functions and branches, and collects all that is in the way."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx

from unetcl.errors import ShapeError
from unetcl.formats.notices import AttentionError
from unetcl.formats.onnx import (
    constants,
    joined,
    layers,
    norms,
    pointwise,
    reductions,
    sampled,
    shuffles,
    sizes,
    uniform,
    views,
)
from unetcl.formats.onnx.attributes import check_attributes
from unetcl.formats.onnx.file import OnnxFile, text
from unetcl.formats.onnx.trace import Trace, readable
from unetcl.formats.onnx.values import Call, Image, Probe, Unknown, Unread, Unsupported, Varying

RULES = {"GatherND": sampled.look_up} | {
    op: rule
    for module in (layers, norms, pointwise, reductions, shuffles, sizes, views)
    for op, rule in module.RULES.items()
}
_PRODUCTS = re.compile(r"(.*\.)?(\w*MatMul|Einsum|Gemm|\w*Attention)")
STANDARD = ("", "ai.onnx")
MAX_NODES, MAX_DEPTH = 50_000, 32
Scope = MutableMapping[str, Any]


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((entry.version for entry in imports if entry.domain in STANDARD), default=1)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _in_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in the file's order unless that is no running order."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, set[int]] = {}
    waiting = [makers[name] for name in outputs if name in makers]
    while waiting:
        if (index := waiting.pop()) not in needs:
            needs[index] = {makers[name] for name in _reads(nodes[index]) if name in makers}
            waiting += needs[index]
    ordered = all(before < index for index in needs for before in needs[index])
    return [nodes[index] for index in (sorted(needs) if ordered else TopologicalSorter(needs).static_order())]


class Walk:
    def __init__(self, file: OnnxFile, trace: Trace) -> None:
        self.file, self.trace = file, trace
        self.problems: dict[str, str] = {}  # each node's label, and why it is in the way
        self.opset = standard_opset(file.model.opset_import)
        self.functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self.visited = self.depth = self.computed = 0

    def graph(self, graph: onnx.GraphProto, outer: Scope, prefix: str = "", given: Any = None) -> list[Any]:
        """The values of a graph's outputs."""
        scope = ChainMap({tensor.name: tensor for tensor in graph.initializer}, outer)
        return self._nodes(graph.node, [output.name for output in graph.output], scope, prefix, given or {})

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope, prefix: str, given: Any
    ) -> list[Any]:
        self.depth += 1
        try:
            ordered = _in_order(nodes, outputs)
        except CycleError:
            raise self.file.damaged("its nodes read each other in a circle") from None
        self.visited += len(nodes) + 1
        if self.visited > MAX_NODES or self.depth > MAX_DEPTH:
            raise self.file.damaged(f"it has over {MAX_NODES} nodes, or functions that call themselves")
        for node in ordered:
            results = self._visit(node, scope, prefix, given)
            scope.update((name, value) for name, value in zip(node.output, results, strict=False) if name)
        self.depth -= 1
        return [self._value(scope, name) for name in outputs]

    def _value(self, scope: Scope, name: str) -> Any:
        if name not in scope:
            raise self.file.damaged(f"it reads {name!r}, which nothing gives")
        if isinstance(scope[name], onnx.TensorProto):
            scope[name] = self.file.array(scope[name])
        return scope[name]

    def _visit(self, node: onnx.NodeProto, scope: Scope, prefix: str, given: dict[str, Any]) -> list[Any]:
        op = text(node.op_type)
        if node.domain not in STANDARD:
            op = f"{text(node.domain)}.{op}"
        name = prefix + text(node.name)
        label = f"{name or text(node.output[0])!r} ({op!r})" if not op.isprintable() else ""
        label = label or f"{name if node.name else prefix + text(node.output[0])!r} ({op})"
        inputs = [self._value(scope, name) if name else None for name in node.input]
        layer = self.trace.free_name(readable(name if node.name else prefix + op) or "layer")
        try:
            attributes = self._attributes(node.attribute, given)
            call = Call(op, label, layer, self.opset, attributes, inputs, len(node.output))
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                return self._function(function, call, f"{name or prefix + text(node.op_type)}/")
            if op == "If" and not isinstance(inputs[0], Unknown):
                branch = attributes["then_branch" if call.known(0).item() else "else_branch"]
                return self.graph(branch, scope, prefix, given)
            results = self._call(call)
            unread = Unread(Unsupported("only its first output is supported", label))
            return results + [unread] * (len(node.output) - len(results))
        except Unsupported as problem:
            self.problems.setdefault(problem.label or label, problem.reason)
        except ShapeError:
            if not self.problems:
                raise
        except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
            detail = f": {str(error)[:200]!r}" if str(error) else ""
            self.problems.setdefault(label, f"its inputs or attributes do not fit it{detail}")
        return [Unknown(_has_image(inputs))] * len(node.output)

    def _attributes(self, attributes: Iterable[onnx.AttributeProto], given: dict[str, Any]) -> dict[str, Any]:
        """Inside a function, an attribute may name one that the caller has given."""
        return {
            entry.name: given[entry.ref_attr_name] if entry.ref_attr_name else self.file.attribute(entry)
            for entry in attributes
            if not entry.ref_attr_name or entry.ref_attr_name in given
        }

    def _function(self, function: onnx.FunctionProto, call: Call, prefix: str) -> list[Any]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, call.inputs, strict=False))
        given = self._attributes(function.attribute_proto, {}) | call.attributes
        return self._nodes(function.node, function.output, scope, prefix, given)

    def _call(self, call: Call) -> list[Any]:
        _refuse_inputs(call)
        unknown = any(isinstance(value, Unknown) for value in call.inputs)
        if not unknown and any(isinstance(value, sampled.Sampled) for value in call.inputs):
            check_attributes(call)
            if followed := sampled.follow(self.trace, call):
                return [followed]
            call = replace(call, inputs=[sampled.resolve(self.trace, x) for x in call.inputs])
        measures = call.op in ("Shape", "Size")
        on_image = _has_image(call.inputs) and not measures
        if call.op not in (RULES if on_image else constants.RULES):
            if "Quantize" in call.op or "Dequantize" in call.op or call.op.startswith("QLinear"):
                raise Unsupported("quantised models are not supported")
            if on_image or call.op not in RULES:
                raise Unsupported("this op is not supported")
            raise Unsupported("this op is supported on the image, but not on constants")
        check_attributes(call)  # even behind a node that could not be read
        if unknown:
            return [Unknown(on_image)] * call.outputs
        if not on_image:
            return self._fold(call)
        if any(isinstance(value, joined.Joined) for value in call.inputs):
            return joined.follow(self.trace, call, self._call)
        if call.op == "Concat" and (whole := joined.join(self.trace, call)):
            return [whole]
        call = uniform.as_numbers(self.trace, call)
        uniform.bound(call.inputs)
        result = RULES[call.op](self.trace, call)
        return result if isinstance(result, list) else [result]

    def _fold(self, call: Call) -> list[Any]:
        def compute(probe: Probe) -> list[Any]:
            inputs = [
                x.at[probe]
                if isinstance(x, Varying)
                else constants.hollow(x.dims[probe])
                if isinstance(x, Image)
                else x
                for x in call.inputs
            ]
            if (result := uniform.fold(replace(call, inputs=inputs))) is None:
                uniform.bound(inputs if call.op not in ("Shape", "Size") else [])
                result = constants.RULES[call.op](replace(call, inputs=inputs))
            arrays = [np.asarray(x) for x in (result if isinstance(result, list) else [result])]
            self.computed += sum(1 if uniform.is_uniform(x) else x.size for x in arrays)
            if self.computed > 4 * self.file.size + 2 * constants.MAX_VALUES:
                raise self.file.damaged("it computes constants far beyond its own size")
            return arrays

        if not any(isinstance(value, Varying | Image) for value in call.inputs):
            return compute(self.trace.probes[0])
        results = self.trace.each(compute)
        return [
            arrays[0]
            if all(uniform.are_equal(x, arrays[0]) for x in arrays[1:])
            else Varying(dict(zip(results, arrays, strict=True)))
            for arrays in zip(*results.values(), strict=True)
        ]


def _refuse_inputs(call: Call) -> None:
    two_images = sum(_has_image([x]) for x in call.inputs[:2]) == 2
    if _PRODUCTS.fullmatch(call.op) and (two_images or "Attention" in call.op):
        raise AttentionError.at(call.label)
    for value in call.inputs:
        if isinstance(value, Unread):
            raise value.problem


def _has_image(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Image) or (isinstance(x, Unknown) and x.is_image) for x in values)
