import contextlib
import json
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stores import chain, contents, edit_manifest, every_op
from unetcl.errors import ModelError
from unetcl.formats.manifest import encode, fingerprint
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.formats.store import read_store, write_store
from unetcl.formats.typed_json import get, plain
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.builder import random_unet

MANIFEST = encode(every_op())[0]
TEXT = json.dumps(MANIFEST, indent=2)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Opens the arrays of `every_op` with another manifest."""
    folder = tmp_path_factory.mktemp("manifest")
    write_store(every_op(), folder)

    def read(data):
        (folder / "manifest.json").write_bytes(data)
        return read_store(folder)

    return read


def changed(place, value):
    manifest = table = json.loads(TEXT)
    for key in place[:-1]:
        table = table[key]
    if value is ...:
        del table[place[-1]]
    else:
        table[place[-1]] = value
    return json.dumps(manifest).encode()


def places(value, place=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*place, key)
        yield from places(value[key], (*place, key))


CONV = "graph", "nodes", 4, "fields"
SCALARS = st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | st.text(max_size=3)
WORDS = st.sampled_from([..., "inf", "same", "Conv", "Input", "Op", "conv_1", *MANIFEST["arrays"]])


@settings(max_examples=300)
@given(st.sampled_from(list(places(MANIFEST))), WORDS | SCALARS | st.lists(SCALARS, max_size=4) | st.just({}))
def test_any_changed_value_gives_a_model_or_a_clear_error(read, place, value):
    with contextlib.suppress(ModelError):
        graph = read(changed(place, value)).graph
        assert min(graph.shapes(Shape(1, graph.input_channels, 8, 12))[graph.outputs[0]]) > 0


@settings(max_examples=100)
@given(st.integers(0, len(TEXT) - 1), st.integers(0, 40), st.binary(max_size=4))
def test_any_damaged_text_gives_a_model_or_a_clear_error(read, start, length, junk):
    data = TEXT.encode()
    with contextlib.suppress(ModelError):
        assert read(data[:start] + junk + data[start + length :]).graph.fingerprint


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*CONV, "stride"), [0, 1], "'conv_4', 'stride' must be above zero"),
        ((*CONV, "stride"), [1.5, 1], "'stride' cannot be"),
        ((*CONV, "padding"), [0, -1, 0, 0], "'padding' must not be negative"),
        ((*CONV, "groups"), 3, "do not divide"),
        ((*CONV, "bias"), "affine_16_shift.npy", "arrays do not fit"),
        ((*CONV, "bias"), "../bias.npy", "not the name of a .npy file in this folder"),
        ((*CONV, "bias"), ..., "'bias' is missing"),
        (("graph", "nodes", 4, "op"), "Conv3D", "has no op 'Conv3D'"),
        (("graph", "nodes", 4, "inputs"), [], "cannot take 0 inputs"),
        (("graph", "nodes", 4, "inputs"), ["later"], "does not come before it"),
        (("arrays", "conv_1_bias.npy", "shape"), [2**30], "does not hold"),
        (("preprocessing", "chanel_order"), "rgb", "no field 'chanel_order'"),
        (("preprocessing", "method"), "z-score", "one of zf, unit"),
        (("preprocessing", "std"), [0], "above zero"),
        (("recipe", "activation"), "relu", "one of auto"),
        (("trained_size",), [8, 8, 8], "must have 2 numbers"),
        (("output_names",), ["a", "b"], "name every output"),
        (("format_version",), "1", "'format_version' cannot be"),
    ],
)
def test_a_wrong_value_is_named(read, place, value, message):
    with pytest.raises(ModelError, match=message):
        read(changed(place, value))


@pytest.mark.parametrize(
    ("data", "message"), [(b"[" * 100_000, "nested"), (b'{"name": 1, "name": 2}', "'name' is given twice")]
)
def test_ambiguous_or_endless_json_is_refused(read, data, message):
    with pytest.raises(ModelError, match=message):
        read(data)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_windows_editor_reads_the_same(read, encoding):
    assert contents(read(TEXT.replace("\n", "\r\n").encode(encoding))) == contents(every_op())


def test_preprocessing_can_be_edited_without_changing_the_fingerprint(tmp_path):
    write_store(every_op(), tmp_path)
    before = read_store(tmp_path)
    edit_manifest(tmp_path, lambda manifest: manifest.update(preprocessing={"method": "none", "mean": [3]}))
    after = read_store(tmp_path)
    assert after.recipe.preprocessing == Preprocessing("none", mean=(3.0,))
    assert after.graph.fingerprint == before.graph.fingerprint


def test_the_fingerprint_follows_every_weight_and_field(read):
    nudged = every_op()
    nudged.graph["batchnorm_2"].op.rvar[3] += 1e-6
    prints = {
        fingerprint(MANIFEST),
        fingerprint(encode(nudged)[0]),
        read(changed(("graph", "nodes", 2, "fields", "epsilon"), 1e-5)).graph.fingerprint,
    }
    assert len(prints) == 3


def test_numpy_scalars_and_strided_arrays_are_stored_as_plain_values(tmp_path):
    weights = np.arange(24, dtype=np.float32).reshape(3, 2, 2, 2).transpose(3, 2, 0, 1)
    conv = ops.Conv(weights, np.zeros(2, np.float32), (np.int64(2), np.int32(1)), groups=np.int64(1))
    pool = ops.Pool("max", (2, 2), (2, 2), ceil_mode=1)
    nodes = Node("x", ops.Input(2)), Node("c", conv, ("x",), part_of="p"), Node("p", pool, ("c",))
    source = replace(chain([]), graph=Graph(nodes, ("p",)))
    write_store(source, tmp_path)
    assert contents(read_store(tmp_path)) == contents(source)


def test_a_volume_network_keeps_its_recipe_and_the_names_of_its_outputs(tmp_path):
    recipe = Recipe(Preprocessing("zscore"), tta=True, flip_axes=(0, 2), heads=("organs",), threshold=0.25)
    graph = random_unet(2, 1, rank=3)
    source = Source("volume", graph, "a test", "", recipe, (4, 6, 8), output_names=("organs",))
    write_store(source, tmp_path)
    assert contents(read_store(tmp_path)) == contents(source)


@dataclass(frozen=True)
class Gain:
    by: float = 1.0


@dataclass(frozen=True)
class Offset:
    by: float = 0.0


def test_steps_of_several_classes_come_back_as_those_classes():
    steps = Offset(-math.inf), Gain(), Gain(2.0)
    table = json.loads(json.dumps({"steps": plain(steps)}, allow_nan=False))
    assert get(table, "steps", tuple[Gain | Offset, ...]) == steps
