"""Random networks against ONNX Runtime, whole and tiled. UNETCL_TEST_SEEDS=500 runs more."""

import os

import numpy as np
import pytest

import unetcl

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
from tests.backends.random_networks import VALUES, Net  # noqa: E402

TOLERANCE = 1e-4
SEEDS = int(os.environ.get("UNETCL_TEST_SEEDS", 3))  # each has seconds' worth of kernels to build


def error(found, expected):
    assert found.shape == expected.shape and np.isfinite(found).all()
    return np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30)


def in_float64(model):
    from onnx.reference import ReferenceEvaluator

    for array in model.graph.initializer:
        if array.data_type == array.FLOAT:
            values = onnx.numpy_helper.to_array(array).astype(np.float64)
            array.CopyFrom(onnx.numpy_helper.from_array(values, array.name))
    return ReferenceEvaluator(model)


def inputs_and_tiles(net):
    yield net.image(1, 40), None
    yield net.image(net.pick(2, 3, 5), 70), None
    if not net.is_global:  # no tile is exact for a global layer
        yield net.image(1, 170), net.pick(32, 37, 48, 64)
    if not net.any_size:
        yield (
            net.image(2, 100)[:, 1:, : -net.pick(1, net.stride - 1)],
            None if net.is_global else net.pick(None, 40),
        )


def check(seed, device, folder):
    net = Net(seed, VALUES[seed % len(VALUES)])
    onnx.save(net.model(), path := folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def reference(x, session, dtype):
        """Reflected at the right and bottom where the graph needs a multiple of its stride."""
        (height, width), step = x.shape[1:3], 1 if net.any_size else net.stride
        x = np.pad(x, [(0, 0), (0, -height % step), (0, -width % step), (0, 0)], "reflect").astype(dtype)
        return session.run(None, {"x": x.transpose(0, 3, 1, 2)})[0].transpose(0, 2, 3, 1)[:, :height, :width]

    model = unetcl.load(path, device=device, preprocess="none", activation="none")
    for x, tile in inputs_and_tiles(net):
        expected = reference(x, session, np.float32)
        if np.isfinite(expected).all() and error(found := model.predict(x, tile=tile), expected) > TOLERANCE:
            # That is no fault where the graph magnifies ONNX Runtime's own rounding nearly as much.
            with np.errstate(all="ignore"):
                exact = reference(x, in_float64(net.model()), np.float64)
            assert error(found, exact) <= max(TOLERANCE, 5 * error(expected, exact)), (x.shape, tile)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_opencl_agrees_with_onnx_runtime(device, seed, tmp_path, caplog):
    check(seed, device, tmp_path)
    assert "kernels instead of" not in caplog.text


def test_a_concatenation_read_whole_and_in_parts_raises_no_doubt(device, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("UNETCL_CACHE_DIR", str(tmp_path / "cache"))  # so that no path is trusted yet
    check(1, device, tmp_path)
    assert "kernels instead of" not in caplog.text


@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + 2))
def test_numpy_agrees_with_onnx_runtime(seed, tmp_path):
    check(seed, "numpy", tmp_path)
