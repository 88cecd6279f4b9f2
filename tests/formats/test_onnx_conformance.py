"""ONNX's own node cases, for every op that the reader has a rule for: each is right or clearly refused.

A case becomes a model with one image input; its other inputs become initializers. It is tried as it is, and,
where that keeps the op's meaning, lifted to N×C×H×W. A 1×1 identity convolution in front settles which axis
holds the channels. The expected values are the case's own, never a runtime's.
"""

import warnings

import numpy as np
import pytest

from tests.formats.onnx_models import helper, onnx, read
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import ModelError

RULES = pytest.importorskip("unetcl.formats.onnx.walk").RULES
numpy_helper = onnx.numpy_helper
# No case of these is an image's: they cast to other types, repeat pixels, or belong to a longer spelling.
WITHOUT_A_CASE = {"Cast", "CastLike", "Erf", "Erfc", "Expand", "GatherND", "If", "Log", "Tile"}
VIEWS = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}  # unetcl gives the image its axes back
JOINS = {"Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "Concat"}
FLOATS = {"float32", "float64", "float16", "bfloat16"}


def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases()
    ops = {case.name: case.model.graph.node[0].op_type for case in found if len(case.model.graph.node) == 1}
    for case in found:  # "_expanded" cases spell the op out as its function body
        if (op := ops.get(case.name.split("_expanded")[0])) in RULES or op == "If":
            yield op, case


def array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def wrapped(op, case):
    """Yields a label, a model, its input, and the expected output."""
    graph = case.model.graph
    inputs, outputs = ([array(value) for value in values] for values in case.data_sets[0])
    if not inputs or any(x is None for x in inputs + outputs) or not inputs[0].size:
        return
    x, names = inputs[0], [value.name for value in graph.input]
    if x.dtype.name not in FLOATS or not np.isfinite(x.astype(np.float64)).all():
        return  # images are finite floats; unetcl fills NaN in on purpose
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)

    def model(fed, before, index, bound=1):
        constants = [
            numpy_helper.from_array(v, n) for n, v in zip(names[bound:], inputs[bound:], strict=True)
        ]
        nodes, source = [], "image"
        if fed.ndim in (4, 5) and x.dtype == np.float32 and fed.shape[1] < 1000:  # the weights are its square
            eye = np.eye(fed.shape[1], dtype=np.float32).reshape(-1, fed.shape[1], *[1] * (fed.ndim - 2))
            constants.append(numpy_helper.from_array(eye, "eye"))
            nodes.append(helper.make_node("Conv", ["image", "eye"], [source := "pinned"]))
        made, extra = before(source)
        output = onnx.ValueInfoProto(name=graph.output[index].name)
        image = helper.make_tensor_value_info("image", kind, fed.shape)
        body = [*nodes, *made, *graph.node]
        whole = helper.make_graph(body, "g", [image], [output], [*constants, *extra, *graph.initializer])
        return helper.make_model(whole, opset_imports=case.model.opset_import)

    def same(source):
        return [helper.make_node("Identity", [source], [names[0]])], []

    def reshaped(source):
        shape = numpy_helper.from_array(np.array(x.shape, np.int64), "own_shape")
        return [helper.make_node("Reshape", [source, "own_shape"], [names[0]])], [shape]

    for index in range(len(outputs) if op == "Split" else 1):
        label, y = case.name + (f"[{index}]" if op == "Split" else ""), outputs[index]
        if x.ndim >= 4:
            yield label, model(x, same, index), x, y
        else:  # the case's own tensor is a view of an image
            shapes = {0: [(1, 1, 1, 1)], 1: [(1, -1, 1, 1)], 2: [], 3: [(1, *x.shape)]}[x.ndim]
            if x.ndim == 2:
                shapes = [(1, 1, *x.shape), (*x.shape, 1, 1)]
            if x.ndim == 3:
                shapes.append((x.shape[0], x.shape[1], x.shape[2], 1))
            for shape in shapes:
                fed = x.reshape(shape)
                yield f"{label} as {fed.shape}", model(fed, reshaped, index), fed, y
            if x.ndim in (2, 3):  # with the channels last
                fed = np.moveaxis(x.reshape(1, -1, *x.shape[-2:]) if x.ndim == 3 else x[None, None], -1, 1)

                def last(source):
                    nodes, shape = reshaped("moved")
                    return [
                        helper.make_node("Transpose", [source], ["moved"], perm=[0, 2, 3, 1]),
                        *nodes,
                    ], shape

                yield f"{label} channels last", model(fed, last, index), fed, y
        # Both operands as images: the input holds them one after another along its channels.
        if (
            op in JOINS
            and len(inputs) > 1
            and 0 < x.ndim < 4
            and all(v.shape == x.shape and v.dtype == x.dtype and np.isfinite(v).all() for v in inputs)
        ):
            shape = (1, *x.shape, *[1] * (3 - x.ndim))
            fed = np.concatenate([v.reshape(shape) for v in inputs], 1)

            def parts(source, count=shape[1]):
                nodes, extra = [], [numpy_helper.from_array(np.array(x.shape, np.int64), "own_shape")]
                for n, name in enumerate(names):
                    extra.append(numpy_helper.from_array(np.arange(count) + n * count, f"pick{n}"))
                    nodes.append(helper.make_node("Gather", [source, f"pick{n}"], [f"part{n}"], axis=1))
                    nodes.append(helper.make_node("Reshape", [f"part{n}", "own_shape"], [name]))
                return nodes, extra

            yield f"{label} all images", model(fed, parts, index, len(names)), fed, y


def agrees(op, label, found, fed, expected, case):
    """`found` has its channels first. It may differ only by axes of length 1, and by a flattening."""
    last = label.endswith("channels last")
    if op == "ArgMax":  # the scores are given, and the mask is the same
        found = found.argmax(1)[:, None]
    elif op == "LogSoftmax":
        found = found - found.max(1, keepdims=True)
        found = found - np.log(np.exp(found).sum(1, keepdims=True))
    if found.size != expected.size:
        return False
    half = "float16" in fed.dtype.name + expected.dtype.name
    rtol, atol = (1e-2, 1e-3) if half else (max(case.rtol, 1e-3), max(case.atol, 1e-5))
    expected = expected.astype(np.float64)
    if op in VIEWS:  # the values must come back as the image that went in
        return np.allclose(found, fed, rtol, atol) and np.allclose(
            np.sort(found, None), np.sort(expected, None)
        )
    if (
        fed.ndim == expected.ndim >= 4
        and " " not in label
        and op != "ArgMax"
        and found.shape != expected.shape
    ):
        return False
    found = found.transpose(0, 2, 3, 1) if last else found
    return np.allclose(found.ravel(), expected.ravel(), rtol, atol)


def result(graph, fed):
    """From the engine, not `predict`, which pads and crops so that the output lines up with the image."""
    engine, pixels = NumpyEngine(graph), fed.astype(np.float32)
    if graph.input_channels != fed.shape[1]:  # no convolution settles it, and the channels were taken as last
        return engine.run(pixels, RunSpec())
    return np.moveaxis(engine.run(np.ascontiguousarray(np.moveaxis(pixels, 1, -1)), RunSpec()), -1, 1)


def test_no_case_is_silently_wrong_and_each_op_passes_some(tmp_path):
    wrong, tried, passed = [], set(), set()
    for op, case in cases():
        for label, model, fed, expected in wrapped(op, case):
            tried.add(op)
            try:
                graph = read(tmp_path, model).graph
            except ModelError:
                continue
            if agrees(op, label, result(graph, fed), fed, expected, case):
                passed.add(op)
            else:
                wrong.append(label)
    assert not wrong
    assert {"Conv", "Resize", "Softmax"} <= tried
    assert tried - passed <= WITHOUT_A_CASE
