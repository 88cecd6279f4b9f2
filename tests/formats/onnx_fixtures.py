"""The stored form of the ONNX fixtures, which scripts/fixtures/make_onnx_fixtures.py writes."""

import lzma
import math
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent.parent / "data" / "onnx"
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))
HOLLOW = "refill"


def noise(seed, *shape):
    """Uniform in -1..1. The legacy generator's numbers are the same in every NumPy."""
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32)


def image(size):
    return noise(0, 1, 3, *size)


def hollow(model):
    """Drops the values of all but the smallest float arrays."""
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.FLOAT and math.prod(tensor.dims) > 8:
            tensor.ClearField("raw_data")
            tensor.doc_string = HOLLOW


def refill(model):
    whole = type(model)()
    whole.CopyFrom(model)
    variances = {node.input[4] for node in model.graph.node if node.op_type == "BatchNormalization"}
    for tensor in whole.graph.initializer:
        if tensor.doc_string == HOLLOW:
            values = noise(zlib.crc32(tensor.name.encode()), *tensor.dims)
            values *= 2 / math.sqrt(values[0].size) if values.ndim > 1 else 0.2
            if values.ndim == 4 and values.shape[1] == 1 < values.shape[2]:
                values *= (
                    3  # depthwise: without this, EfficientNet's deep layers would not show in its output
                )
            tensor.raw_data = (values + (tensor.name in variances)).astype("<f4").tobytes()
    return whole


def save(name, model, expected):
    """`expected` maps each input size to the list of outputs, with their channels first."""
    graph = model.graph
    for item in [
        model,
        graph,
        *graph.node,
        *graph.value_info,
        *graph.input,
        *graph.output,
        *graph.initializer,
    ]:
        item.ClearField("metadata_props")  # stack traces, with the paths of the machine that exported
    for node in graph.node:
        node.ClearField("doc_string")
    arrays = {
        f"{'x'.join(map(str, size))}_{index}": y
        for size, ys in expected.items()
        for index, y in enumerate(ys)
    }
    packed = np.frombuffer(lzma.compress(model.SerializeToString()), np.uint8)
    np.savez_compressed(FOLDER / f"{name}.npz", model=packed, **arrays)


def load(name):
    """The model, and the expected outputs for each input size."""
    import onnx

    expected = {}
    with np.load(FOLDER / f"{name}.npz") as arrays:
        for key in sorted(set(arrays) - {"model"}):
            expected.setdefault(tuple(map(int, key.split("_")[0].split("x"))), []).append(arrays[key])
        return refill(onnx.load_from_string(lzma.decompress(arrays["model"].tobytes()))), expected
