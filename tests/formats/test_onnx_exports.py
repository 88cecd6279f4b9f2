"""Real exports of small U-Nets, at the size of the export and at another."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.formats import onnx_fixtures as fixtures
from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.formats.onnx import read_onnx
from unetcl.formats.source import ReadOptions
from unetcl.graph import ops

onnx = pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def read(name):
        model, expected = fixtures.load(name)
        path = tmp_path_factory.mktemp("onnx") / f"{name}.onnx"
        onnx.save(model, path)
        source = read_onnx(path, ReadOptions())
        path.unlink()
        return source, expected

    return read


def check(source, expected, device):
    assert all(len(outputs) == len(source.graph.outputs) for outputs in expected.values())
    for index, name in enumerate(source.graph.outputs):
        engine = open_engine(replace(source.graph, outputs=(name,)), device)
        for size, outputs in expected.items():
            found = engine.run(np.ascontiguousarray(np.moveaxis(fixtures.image(size), 1, -1)), RunSpec())
            wanted = outputs[index]
            if wanted.ndim == 3:  # flattened to N × pixels × classes
                wanted = wanted.reshape(1, *size, -1).transpose(0, 3, 1, 2)
            assert np.moveaxis(found, -1, 1).shape == wanted.shape
            assert np.abs(np.moveaxis(found, -1, 1) - wanted).max() <= 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize("name", fixtures.NAMES)
def test_numpy_gives_the_frameworks_numbers(exported, name):
    check(*exported(name), "numpy")


@pytest.mark.parametrize("name", fixtures.NAMES)
def test_opencl_gives_the_frameworks_numbers(exported, name, device):
    check(*exported(name), device)


@pytest.mark.parametrize("name", [name for name in fixtures.NAMES if name.startswith("residual")])
def test_what_the_exporter_spelled_out_is_one_layer_again(exported, name):
    graph = exported(name)[0].graph
    kinds = [node.op.kind for node in graph if isinstance(node.op, ops.Activation)]
    assert kinds == ["gelu", "swish", "clip", "hard_sigmoid", "gelu_tanh", "mish", "hard_swish"]
    assert [node.op.groups for node in graph if isinstance(node.op, ops.GroupNorm)] == [2]
    assert not any(isinstance(node.op, ops.Affine | ops.Resize) for node in graph)


def test_a_fixed_size_is_remembered_and_names_are_readable(exported):
    static, dynamic = exported("plain_script_static")[0], exported("plain_dynamo_dynamic")[0]
    assert (static.trained_size, dynamic.trained_size) == ((32, 48), None)
    assert static.graph.layers[:3] == ["image", "down.0.0.Conv", "down.0.2.Relu"]
    assert static.recipe.preprocessing.method == "unit"


@pytest.mark.parametrize("name", [name for name in fixtures.NAMES if name.startswith("tf2onnx_keras")])
def test_the_norms_and_the_upsampling_that_tf2onnx_spelled_out_are_one_layer_again(exported, name):
    kinds = [type(node.op) for node in exported(name)[0].graph]
    assert [kinds.count(kind) for kind in (ops.GroupNorm, ops.ChannelNorm, ops.Resize, ops.Binary)] == [
        2,
        1,
        1,
        0,
    ]
