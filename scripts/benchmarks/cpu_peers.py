"""The engines that cpu.py compares unetcl with, each in fp32 and at its best settings.

A peer is a function from the network's input to its output, both NCHW.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.passes import simplify
from unetcl.graph.shape import Array

Peer = Callable[[Array], Array]


def fold_batch_norms(graph: Graph) -> Graph:
    """Do for the peers what their converters would: merge each batch norm into its convolution."""
    graph, nodes = simplify(graph), {}
    for node in graph:
        if isinstance(node.op, ops.BatchNorm):
            before, affine = nodes.pop(node.inputs[0]), node.op.as_affine()
            weights, bias = (
                before.op.weights * affine.scale[:, None, None, None],
                before.op.bias * affine.scale,
            )
            node = Node(
                node.name, replace(before.op, weights=weights, bias=bias + affine.shift), before.inputs
            )
        nodes[node.name] = node
    return Graph(tuple(nodes.values()), graph.outputs)


def _onnx_node(op: ops.Op, source: Shape) -> tuple[str, list[Array | None], dict[str, Any]]:
    """The type, constant inputs and attributes."""
    match op:
        case ops.Conv():
            window = {"strides": op.stride, "pads": op.pads(source), "kernel_shape": op.weights.shape[2:]}
            return "Conv", [op.weights, op.bias], {**window, "dilations": op.dilation, "group": op.groups}
        case ops.ConvTranspose(groups=1, dilation=(1, 1)):
            return (
                "ConvTranspose",
                [op.weights.swapaxes(0, 1), op.bias],
                {"strides": op.stride, "pads": op.crop},
            )
        case ops.Pool():
            window = {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.pads(source)}
            return "MaxPool" if op.kind == "max" else "AveragePool", [], window
        case ops.Resize(mode="nearest"):
            rule = {"mode": "nearest", "nearest_mode": op.rounding, "coordinate_transformation_mode": op.rule}
            return "Resize", [None, np.array([1, 1, *op.scale], np.float32)], rule
        case ops.Activation(kind="relu" | "sigmoid"):
            return op.kind.title(), [], {}
        case ops.Activation(kind="elu", beta=1):
            return "Elu", [], {"alpha": float(op.alpha)}
        case ops.Concat() | ops.Softmax():
            return type(op).__name__, [], {"axis": 1}
    raise SystemExit(f"The benchmark cannot export {type(op).__name__} to ONNX.")


def write_onnx(graph: Graph, shape: Shape, path: Path) -> Path:
    """With a fixed size, which lets the peers optimise the most."""
    import onnx
    from onnx import helper, numpy_helper

    graph, nodes, constants = fold_batch_norms(graph), [], []
    shapes = graph.shapes(shape)
    for node in graph.nodes[1:]:
        kind, arrays, attributes = _onnx_node(node.op, shapes[node.inputs[0]])
        names = ["" if array is None else f"{node.name}:{index}" for index, array in enumerate(arrays)]
        constants += [
            numpy_helper.from_array(np.array(a), n) for a, n in zip(arrays, names, strict=True) if n
        ]
        nodes.append(helper.make_node(kind, [*node.inputs, *names], [node.name], **attributes))
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name])
        for name in (graph.input, graph.outputs[0])
    )
    body = helper.make_graph(nodes, "unet", [first], [last], constants)
    onnx.save(helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


def onnx_runtime(model: Path, threads: int, save_as: Path | None = None) -> Peer:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if save_as:
        options.optimized_model_filepath = str(save_as)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{save_as.stem}.bin"
        )
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def openvino(model: Path, threads: int) -> Peer:
    sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None  # never import its telemetry
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _write_ncnn(graph: Graph, shape: Shape, stem: Path) -> None:
    """ZF_UNET_224's ops only. A blob has one reader there, so a tensor with several is split."""
    graph, lines, data = fold_batch_norms(graph), [], []
    blobs: dict[str, list[str]] = {}
    for node in graph:
        op, inputs = node.op, [blobs[name].pop() for name in node.inputs]
        match op:
            case ops.Activation():  # part of its convolution
                lines[-1] += f" 9={ {'relu': 1, 'sigmoid': 4}[op.kind] }"
                name, kind = inputs[0], None
            case ops.Input():
                kind, options = "Input", f"0={shape.width} 1={shape.height} 2={shape.channels}"
            case ops.Conv():
                side = op.weights.shape[2]
                kind, options = (
                    "Convolution",
                    f"0={len(op.bias)} 1={side} 4={side // 2} 5=1 6={op.weights.size}",
                )
                data += [bytes(4), op.weights.tobytes(), op.bias.tobytes()]
            case ops.Pool():
                kind, options = "Pooling", "0=0 1=2 2=2"
            case ops.Resize():
                kind, options = "Interp", "0=1 1=2.0 2=2.0"
            case _:
                kind, options = "Concat", ""
        if kind:
            name = f"t{len(lines)}"
            lines.append(f"{kind} n{len(lines)} {len(inputs)} 1 {' '.join([*inputs, name])} {options}")
        blobs[node.name] = [name]
        if (count := len(graph.readers[node.name])) > 1:
            blobs[node.name] = [f"{name}_{index}" for index in range(count)]
            lines.append(f"Split n{len(lines)} 1 {count} {name} {' '.join(blobs[node.name])}")
    total = sum(int(line.split()[3]) for line in lines)
    stem.with_suffix(".param").write_text("\n".join(["7767517", f"{len(lines)} {total}", *lines, ""]))
    stem.with_suffix(".bin").write_bytes(b"".join(data))


def _load_ncnn(stem: Path, threads: int, settings: dict[str, bool]) -> Peer:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    for name, value in settings.items():
        setattr(net.opt, name, value)
    if net.load_param(str(stem.with_suffix(".param"))) or net.load_model(str(stem.with_suffix(".bin"))):
        raise SystemExit("ncnn could not load the exported model.")

    def run(x: Array) -> Array:
        extractor, planes = net.create_extractor(), x[0]
        extractor.input(net.input_names()[0], ncnn.Mat(planes))
        return np.array(extractor.extract(net.output_names()[0])[1])[None]

    return run


def ncnn(graph: Graph, x: Array, stem: Path, threads: int) -> Peer:
    """The faster of its own choice of Winograd tiles, and of that choice without the largest."""
    _write_ncnn(graph, Shape(*x.shape), stem)
    peers = [_load_ncnn(stem, threads, settings) for settings in ({}, {"use_winograd63_convolution": False})]
    times = np.zeros((4, len(peers)))
    for attempt, index in np.ndindex(times.shape):
        start = time.perf_counter()
        peers[index](x)
        times[attempt, index] = time.perf_counter() - start
    return peers[times.min(0).argmin()]
