"""Writes tests/data/onnx/: real exports of small U-Nets, with the outputs that the tests expect.

    pip install torch onnx onnxscript onnxruntime
    pip install segmentation-models-pytorch monai dynamic-network-architectures
    python scripts/make_onnx_fixtures.py [NAME...]

The name "tf2onnx" needs tensorflow and tf2onnx in place of the PyTorch packages.

A fixture is the exporter's own graph. Its large arrays are left out, and tests.formats.onnx_fixtures
refills them from a seed. The expected outputs are the framework's where nothing was left out. Otherwise they
are ONNX Runtime's for the refilled file, after a check that it agrees with the framework on the original.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.formats import onnx_fixtures as fixtures

# Name: the size of the export, another size, and the exporters and kinds of size to try.
ALL = ("script_static", "script_dynamic", "dynamo_static", "dynamo_dynamic")
CASES = {
    "plain": ((32, 48), (37, 26), ALL),
    "valid": ((44, 52), (60, 48), ALL),
    "residual": ((32, 48), (24, 20), ALL),
    "attention": ((32, 48), (27, 38), ALL),
    "smp_resnet": ((64, 96), (96, 32), ("script_dynamic", "dynamo_static")),
    "smp_efficientnet": ((64, 96), (96, 32), ("script_static", "dynamo_dynamic")),
    "monai": ((32, 48), (24, 20), ("script_dynamic", "dynamo_static")),
    "nnunet": ((32, 48), (24, 20), ("script_static", "dynamo_dynamic")),
    "tf2onnx": ((32, 48), (24, 20), ("static", "dynamic")),
}
Exported = tuple[onnx.ModelProto, Callable[[np.ndarray], list[np.ndarray]]]


def export_torch(name: str, variant: str, size: tuple[int, int]) -> Exported:
    import torch
    from onnx_fixture_networks import build

    network, x = build(name), torch.tensor(fixtures.image(size))
    options: dict[str, Any] = {"dynamo": variant.startswith("dynamo"), "input_names": ["image"]}
    if variant == "script_static":
        options["opset_version"] = 11
    elif variant == "script_dynamic":
        options |= {"opset_version": 17, "dynamic_axes": {"image": {0: "batch", 2: "height", 3: "width"}}}
    elif variant == "dynamo_dynamic":
        options["dynamic_shapes"] = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)]
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(network, (x,), f"{folder}/model.onnx", verbose=False, **options)
        model = onnx.load(f"{folder}/model.onnx")

    def run(x: np.ndarray) -> list[np.ndarray]:
        outputs = network(torch.tensor(x))
        return [y.detach().numpy() for y in (outputs if isinstance(outputs, list | tuple) else [outputs])]

    return model, run


def export_keras(name: str, variant: str, size: tuple[int, int]) -> Exported:
    import keras
    import tensorflow as tf
    import tf2onnx
    from keras import layers

    keras.utils.set_random_seed(0)
    shape = (*size, 3) if variant == "static" else (None, None, 3)
    image = keras.Input(shape)
    skip = layers.Conv2D(4, 3, padding="same", activation="elu")(layers.Rescaling(1 / 255)(image))
    x = layers.SeparableConv2D(6, 3, strides=2, padding="same", activation="swish")(skip)
    middle = x = layers.BatchNormalization(gamma_initializer="random_normal")(x)
    gate = layers.Dense(6, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.MaxPooling2D()(x * layers.Reshape((1, 1, 6))(gate))
    x = layers.Conv2DTranspose(6, 3, strides=2, padding="same", bias_initializer="random_normal")(x)
    x = layers.Conv2D(4, 2, padding="same", activation="gelu")(layers.LeakyReLU()(x) + middle)
    x = layers.Concatenate()(
        [layers.UpSampling2D()(x), layers.UpSampling2D(interpolation="bilinear")(x), skip]
    )
    x = layers.Cropping2D(((1, 0), (0, 2)))(layers.ZeroPadding2D(((0, 1), (2, 0)))(x))
    network = keras.Model(image, layers.Conv2D(3, 1, activation="softmax")(x))
    signature = [tf.TensorSpec((None, *shape), name="image")]
    model, _ = tf2onnx.convert.from_function(tf.function(lambda x: network(x)), signature, opset=15)
    anywhere = keras.models.clone_model(network, keras.Input((None, None, 3)))
    anywhere.set_weights(network.get_weights())
    return model, lambda x: [np.array(anywhere(x.transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)]


def run_onnx(model: onnx.ModelProto, x: np.ndarray) -> list[np.ndarray]:
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": x})


def refilled_outputs(exported: Exported, size: tuple[int, int]) -> list[np.ndarray]:
    """Hollows the model, once it is seen to be a true export, and runs its refilled form."""
    (model, run), x = exported, fixtures.image(size)
    if not any(tensor.doc_string == fixtures.HOLLOW for tensor in model.graph.initializer):
        np.testing.assert_allclose(run_onnx(model, x)[0], run(x)[0], atol=1e-4 * np.abs(run(x)[0]).max())
        fixtures.hollow(model)
    return run_onnx(fixtures.refill(model), x)


def make(name: str, variant: str) -> None:
    size, other, _ = CASES[name]
    static = variant.endswith("static")
    if static and name in ("plain", "attention"):  # only the arithmetic of a dynamic export takes odd sizes
        other = (24, 20)
    model, run = exported = (export_keras if name == "tf2onnx" else export_torch)(name, variant, size)
    if name.startswith("smp"):
        again = export_torch(name, variant, other) if static else exported
        expected = {size: refilled_outputs(exported, size), other: refilled_outputs(again, other)}
    else:
        expected = {each: run(fixtures.image(each)) for each in (size, other)}
    fixtures.save(f"{name}_{variant}", model, expected)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        for variant in CASES[name][2]:
            make(name, variant)
            print("Wrote", name, variant, flush=True)
