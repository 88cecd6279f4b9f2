"""The engines that race_cpu.py compares unetcl with, each in fp32 and at its best settings.

A peer is a function from the network's input to its output, both with channels first.
"""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from unetcl.graph import Graph, Shape, ops
from unetcl.graph.passes import simplify
from unetcl.graph.shape import Array

Peer = Callable[[Array], Array]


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
        case ops.BatchNorm():
            return "BatchNormalization", [op.gamma, op.beta, op.rmean, op.rvar], {"epsilon": op.epsilon}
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
    """A Keras model for the peers. A fixed size lets them optimise the most."""
    import onnx
    from onnx import helper, numpy_helper

    graph, nodes, constants = simplify(graph), [], []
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


def resized_onnx(model: Path, shape: Shape, path: Path) -> Path:
    """An ONNX file with its input fixed at this shape."""
    import onnx

    proto = onnx.load(model)
    for axis, length in zip(proto.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        axis.dim_value = length
    proto.graph.ClearField("value_info")
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    onnx.save(onnx.shape_inference.infer_shapes(proto), path)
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


def _load_ncnn(model: Path, threads: int, settings: dict[str, bool]) -> Peer:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    for name, value in settings.items():
        setattr(net.opt, name, value)
    if net.load_param(str(model.with_suffix(".ncnn.param"))) or net.load_model(
        str(model.with_suffix(".ncnn.bin"))
    ):
        raise ValueError("it cannot load the converted model")

    def run(x: Array) -> Array:
        extractor, planes = net.create_extractor(), x[0]
        extractor.input(net.input_names()[0], ncnn.Mat(planes))
        return np.array(extractor.extract(net.output_names()[0])[1])[None]

    return run


def ncnn(model: Path, threads: int, x: Array) -> Peer:
    """The faster of its own choice of Winograd tiles, and of that choice without the largest."""
    if not ((package := importlib.util.find_spec("pnnx")) and package.origin):  # importing it needs torch
        raise ValueError("its converter is missing: pip install --no-deps pnnx")
    converter = Path(package.origin).with_name("pnnx")
    subprocess.run([converter, model.name, "fp16=0"], cwd=model.parent, capture_output=True, check=True)
    peers = [_load_ncnn(model, threads, settings) for settings in ({}, {"use_winograd63_convolution": False})]
    times = np.zeros((4, len(peers)))
    for attempt, index in np.ndindex(times.shape):
        start = time.perf_counter()
        peers[index](x)
        times[attempt, index] = time.perf_counter() - start
    return peers[times.min(0).argmin()]
