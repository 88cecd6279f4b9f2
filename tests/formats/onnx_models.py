"""Writes small ONNX models by hand."""

import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.formats.onnx import read_onnx
from unetcl.formats.source import ReadOptions

onnx = pytest.importorskip("onnx")
helper = onnx.helper
FREE = ("n", 4, "h", "w")
SIZES = [(9, 14), (12, 7), (16, 24)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class Net:
    """`net.Relu(x)` adds a node and returns its output. Inputs that are no names become constants."""

    def __init__(self, dims=FREE, opset=17, kind=onnx.TensorProto.FLOAT):
        self.dims, self.opset, self.kind = dims, opset, kind
        self.nodes, self.constants, self.functions = [], [], []

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}_{len(self.nodes)}" + "'" * index for index in range(outputs)]
            self.nodes.append(helper.make_node(op, map(self._name, inputs), names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else None)
        self.constants.append(onnx.numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, *outputs):
        outputs = map(helper.make_empty_tensor_value_info, outputs or self.nodes[-1].output[:1])
        inputs = [helper.make_tensor_value_info("x", self.kind, self.dims)]
        graph = helper.make_graph(self.nodes, "net", inputs, list(outputs), self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(graph, opset_imports=opsets, functions=self.functions, ir_version=10)


def read(folder, model):
    path = folder / "model.onnx"
    path.unlink(missing_ok=True)  # overwriting a file makes ext4 wait for the disk
    path.write_bytes((model.model() if isinstance(model, Net) else model).SerializeToString())
    return read_onnx(path, ReadOptions())


def reference(model, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def agree(folder, net, sizes=SIZES, channels_last=False):
    source = read(folder, net)
    for size in sizes:
        pixels = normal(1, *size, source.graph.input_channels)
        found = NumpyEngine(source.graph).run(pixels, RunSpec())
        if not channels_last:
            pixels, found = np.moveaxis(pixels, -1, 1), np.moveaxis(found, -1, 1)
        expected = reference(net.model(), np.ascontiguousarray(pixels))
        assert found.shape == expected.shape
        assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()
    return source.graph
