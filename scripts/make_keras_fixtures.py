#!/usr/bin/env python3
"""Write tests/data/keras: small U-Nets saved by real Keras, and Keras's outputs for them.

Usage: make_keras_fixtures.py WRITER [MODEL...], in an environment that has the writer's packages:

    keras3          tensorflow-cpu
    tf_keras        tensorflow-cpu tf-keras segmentation_models
    tf_keras_2_3    Python 3.6, tensorflow==2.3.4 h5py<3
    keras2_tf1      Python 3.6, keras==2.2.4 tensorflow==1.13.1 h5py<3
    keras2_theano   Python 3.6, keras==2.2.4 theano==1.0.5 h5py<3
    keras1_theano   Python 3.6, keras==1.2.2 theano==1.0.5 h5py<3
"""

import importlib
import lzma
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.formats.keras_fixtures import FOLDER, seeded_image, unpack

WRITER = sys.argv[1] if sys.argv[1:] else sys.exit(__doc__)
os.environ["THEANO_FLAGS"] = "cxx=,optimizer=None,floatX=float32"  # needs no compiler or BLAS
os.environ["KERAS_BACKEND"] = "theano" if WRITER.endswith("theano") else "tensorflow"
os.environ.update(SM_FRAMEWORK="tf.keras", TF_USE_LEGACY_KERAS=str(int(WRITER == "tf_keras")))
keras = importlib.import_module(
    {"tf_keras": "tf_keras", "tf_keras_2_3": "tensorflow.keras"}.get(WRITER, "keras")
)
if WRITER == "keras1_theano":
    importlib.import_module("theano.ifelse")  # Keras 1 expects it to be loaded
L, Model = keras.layers, keras.models.Model
SIZE = (32, 48)


def conv(x: Any, filters: int, size: Any = 3, **options: Any) -> Any:
    return L.Conv2D(filters, size, **{"padding": "same", **options})(x)


def plain() -> Any:
    image = L.Input((*SIZE, 3))
    skip = conv(conv(L.Rescaling(1 / 255)(image), 4, activation="relu"), 4, activation="elu")
    x = L.Dropout(0.5)(conv(L.MaxPooling2D()(skip), 6, activation="relu"))
    x = L.Concatenate()([L.Conv2DTranspose(4, 2, strides=2, padding="same")(x), skip])
    return Model(image, conv(conv(x, 4, 2, activation="relu"), 3, 1, activation="softmax"))


def valid() -> Any:
    image = L.Input((*SIZE, 1))
    skip = conv(image, 4, padding="valid", activation="relu")
    x = conv(L.MaxPooling2D()(skip), 5, padding="valid", activation="relu")
    x = L.Concatenate()([L.Cropping2D(((1, 2), (3, 0)))(skip), L.Conv2DTranspose(4, 3, strides=2)(x)])
    return Model(image, conv(x, 2, padding="valid"))


def residual() -> Any:
    def block(x: Any, filters: int, stride: int) -> Any:
        y = L.LeakyReLU()(L.BatchNormalization(scale=False)(conv(x, filters, strides=stride, use_bias=False)))
        y = L.BatchNormalization(center=False)(
            L.SeparableConv2D(filters, 3, padding="same", depth_multiplier=2)(y)
        )
        return L.PReLU(shared_axes=[1, 2])(L.Add()([y, conv(x, filters, 1, strides=stride)]))

    image = L.Input((None, None, 2))
    skip = block(image, 4, 1)
    x = L.UpSampling2D(interpolation="bilinear")(block(skip, 6, 2))
    return Model(image, conv(block(L.Concatenate()([x, skip]), 4, 1), 1, 1))


def attention() -> Any:
    image = L.Input((*SIZE, 3))
    skip = conv(L.Lambda(lambda x: x / 255, name="scale")(image), 4, activation="relu")
    x = conv(L.AveragePooling2D(2)(skip), 8, activation="swish")
    squeezed = L.Dense(2, activation="relu")(L.GlobalAveragePooling2D()(x))
    x = L.Multiply()([x, L.Reshape((1, 1, 8))(L.Dense(8, activation="sigmoid")(squeezed))])
    x = L.Multiply()([L.Dense(8, activation="hard_sigmoid")(L.GlobalMaxPooling2D()(x)), x])
    gate = L.Activation("relu")(L.Add()([conv(skip, 3, 2, strides=2), conv(x, 3, 1)]))
    gate = L.UpSampling2D()(conv(gate, 1, 1, activation="sigmoid"))
    x = L.Concatenate()([L.Multiply()([gate, skip]), L.Conv2DTranspose(4, 3, strides=2, padding="same")(x)])
    return Model(image, L.Activation("softmax")(L.Reshape((-1, 2))(conv(x, 2, 1))))


def nested() -> Any:
    """Models within models, with a frozen layer, and layers and models that are called twice."""
    inner = L.Input((None, None, 4))
    first = L.BatchNormalization()(conv(conv(inner, 4, trainable=False), 4))
    encoder = Model(inner, [first, conv(L.MaxPooling2D()(first), 4)])
    start = L.Conv2D(4, 3, padding="same", input_shape=(None, None, 4))
    block = keras.models.Sequential([start, L.BatchNormalization(), L.ReLU()])
    shared = L.Conv2D(4, 3, padding="same", activation="tanh")
    image = L.Input((*SIZE, 1))
    skip, x = encoder(shared(conv(image, 4)))
    other, _ = encoder(block(skip))
    x = L.Concatenate()([L.UpSampling2D()(shared(block(x))), other])
    return Model(image, [conv(x, 1, 1), conv(skip, 2, 1)])


def sequential() -> Any:
    layers = [
        L.Conv2D(4, (3, 2), strides=(2, 1), padding="same", activation="selu", input_shape=(*SIZE, 2)),
        L.ZeroPadding2D(((0, 1), (2, 1))),
        L.MaxPooling2D((3, 2), strides=(1, 2), padding="same"),
        L.Conv2D(3, 2, padding="same", activation="hard_sigmoid"),
        L.AveragePooling2D(3, strides=2, padding="same"),
        L.GaussianNoise(0.1),
        L.Conv2DTranspose(3, 3, strides=2, padding="same"),
        L.BatchNormalization(),
        L.Conv2D(2, 3, padding="same"),
    ]
    upsample = [] if WRITER.endswith("theano") else [L.UpSampling2D((2, 3), interpolation="bilinear")]
    return keras.models.Sequential(layers + upsample)


def assorted() -> Any:
    image = L.Input((*SIZE, 3))
    x = L.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])(L.RandomFlip()(image))
    x = L.GroupNormalization(2)(conv(x, 4, dilation_rate=(2, 3), activation="gelu"))
    x = L.GroupNormalization(-1, scale=False)(L.DepthwiseConv2D(3, strides=2, depth_multiplier=2)(x))
    x = conv(L.Resizing(16, 24)(x), 4, groups=2, activation=L.LeakyReLU(0.1))
    parts = [L.ReLU(0.5)(x), L.ReLU(negative_slope=0.2)(x), L.ELU(0.7)(x), L.Softmax()(x)]
    parts += [L.Activation(name)(x) for name in ("mish", "softplus", "leaky_relu", "relu6")]
    parts += [merge()(parts[:3]) for merge in (L.Average, L.Maximum, L.Minimum)] + [L.Subtract()(parts[:2])]
    x = L.Dense(4)(L.Concatenate()(parts))
    ups = [L.Conv2DTranspose(1, size, strides=2, padding="same")(x) for size in (1, 4, 5)]
    ups += [
        L.Resizing(32, 48, interpolation="nearest")(L.Conv2DTranspose(1, 3, strides=2, output_padding=1)(x))
    ]
    return Model(image, L.Concatenate()(ups))


def channels_first() -> Any:
    first = {"data_format": "channels_first"}
    image = L.Input((2, *SIZE))
    skip = L.BatchNormalization(axis=1)(conv(image, 4, activation="relu", **first))
    x = L.UpSampling2D(**first)(conv(L.MaxPooling2D(**first)(skip), 5, **first))
    x = L.Reshape((3, SIZE[0] * SIZE[1]))(conv(L.Concatenate(axis=1)([x, skip]), 3, 1, **first))
    return Model(image, L.Activation("softmax")(L.Permute((2, 1))(x)))


def operations() -> Any:
    """Operators and functions in place of layers."""
    import tensorflow as tf

    image = L.Input((*SIZE, 3))
    x = conv((image[..., ::-1] - np.array([0.1, 0.2, 0.3], np.float32)) / 0.5, 4)
    pads = [[0, 0], [1, 2], [2, 1], [0, 0]]
    if WRITER == "keras3":
        ops = keras.ops
        maps = ops.concatenate([ops.mean(x, -1, keepdims=True), ops.max(x, axis=-1, keepdims=True)], axis=-1)
        x = x * ops.sigmoid(conv(maps, 1)) + ops.mean(x, axis=(1, 2), keepdims=True)
        y = ops.image.resize(
            conv(ops.pad(ops.relu(x), pads, "reflect"), 4, 4, strides=2, padding="valid"), SIZE
        )
        y = ops.clip(ops.maximum(y, 0.1), 0, 2)
    else:
        maps = tf.concat([tf.reduce_mean(x, -1, keepdims=True), tf.reduce_max(x, axis=-1, keepdims=True)], -1)
        x = x * tf.sigmoid(conv(maps, 1)) + tf.reduce_mean(x, axis=(1, 2), keepdims=True)
        y = conv(tf.pad(tf.nn.relu(x), pads, "REFLECT"), 4, 4, strides=2, padding="valid")
        y = tf.image.resize(y, tf.shape(x)[1:3]) + tf.nn.depth_to_space(conv(y, 16), 2)
        y = tf.clip_by_value(tf.maximum(tf.cast(y, tf.float32), 0.1), 0, 2)
    return Model(image, conv((1 - y)[:, 2:-1, 1:, :3] - 2 * x[:, 3:, :-1, 1:], 2))


def caffe() -> Any:
    """The preprocessing of ResNet50 and VGG, inside the model."""
    image = L.Input((*SIZE, 3))
    return Model(image, conv(keras.applications.resnet50.preprocess_input(image), 1))


def zf_unet() -> Any:
    """ZF_UNET_224 at width 2, with 5 bands, 2 classes and the older revision's last batch norm."""

    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = L.Activation("relu")(L.BatchNormalization()(conv(x, filters)))
        return x

    x = image = L.Input((32, 64, 5))
    skips = []
    for level in range(5):
        skips.append(block(x, 2 << level))
        x = L.MaxPooling2D()(skips[-1])
    x = block(x, 64)
    for level in reversed(range(5)):
        x = block(L.Concatenate()([L.UpSampling2D()(x), skips[level]]), 2 << level)
    x = L.BatchNormalization()(conv(L.SpatialDropout2D(0.2)(x), 2, 1))
    return Model(image, L.Activation("sigmoid")(x))


def segmentation_model(backbone: str, **options: Any) -> Any:
    import segmentation_models

    filters = (16, 8, 8, 4, 4)
    return segmentation_models.Unet(
        backbone, (64, 96, 3), encoder_weights=None, decoder_filters=filters, **options
    )


def resnet() -> Any:
    return segmentation_model("resnet18", activation="linear", decoder_block_type="transpose")


def efficientnet() -> Any:
    return segmentation_model("efficientnetb0", activation="linear")


def mobilenet() -> Any:
    """The U-Net of TensorFlow's tutorial: a frozen encoder from keras.applications, as a nested model."""
    base = keras.applications.MobileNetV2((64, 96, 3), alpha=0.35, include_top=False, weights=None)
    encoder = Model(base.input, [base.get_layer(f"block_{n}_expand_relu").output for n in (1, 3, 6)])
    encoder.trainable = False
    image = L.Input((64, 96, 3))
    *skips, x = encoder(image)
    for skip in reversed(skips):
        up = [
            L.Conv2DTranspose(4, 3, strides=2, padding="same", use_bias=False),
            L.BatchNormalization(),
            L.ReLU(),
        ]
        x = L.Concatenate()([keras.models.Sequential(up)(x), skip])
    return Model(image, L.Conv2DTranspose(1, 3, strides=2, padding="same")(x))


def multi_gpu() -> Any:
    """The layers that `multi_gpu_model` puts round a model."""
    model = valid()
    image = L.Input(model.input_shape[1:])
    halves = [L.Lambda(lambda x: x[:1])(image), L.Lambda(lambda x: x[1:])(image)]
    return Model(image, L.Concatenate(axis=0)([model(half) for half in halves]))


def keras_1() -> Any:
    def conv_1(x: Any, filters: int, size: int, **options: Any) -> Any:
        return L.Convolution2D(filters, size, size, border_mode="same", dim_ordering="th", **options)(x)

    image = L.Input((2, *SIZE))
    skip = L.LeakyReLU()(L.BatchNormalization(axis=1)(conv_1(image, 4, 3, bias=False)))
    x = conv_1(L.MaxPooling2D(dim_ordering="th")(skip), 4, 2, activation="relu")
    up = L.Deconvolution2D(3, 2, 2, (None, 3, *SIZE), subsample=(2, 2), dim_ordering="th")(x)
    x = L.merge([L.UpSampling2D(dim_ordering="th")(x), skip], mode="sum")
    x = L.ZeroPadding2D((1, 2), dim_ordering="th")(L.merge([x, up], mode="concat", concat_axis=1))
    return Model(image, conv_1(x, 2, 3, subsample=(2, 2)))


# The files of each model. "weights.h5" and "hdf5.h5" (Keras 2's layout) hold weights only.
WHOLE, ALL = ("h5", "keras"), ("h5", "keras", "weights.h5")
MODELS = {
    "keras3": {
        **dict.fromkeys([plain, nested, sequential, zf_unet], ALL),
        **dict.fromkeys([valid, residual, attention, assorted, operations, mobilenet], WHOLE),
        caffe: ("keras",),
    },
    "tf_keras": {
        **dict.fromkeys([plain, nested, sequential], (*ALL, "hdf5.h5")),
        **dict.fromkeys([residual, attention], WHOLE),
        **dict.fromkeys([valid, assorted, operations, caffe, resnet, efficientnet, mobilenet], ("h5",)),
    },
    "tf_keras_2_3": dict.fromkeys([nested, operations], ("h5",)),
    "keras2_tf1": {**dict.fromkeys([nested, sequential, multi_gpu], ("h5",)), zf_unet: ("hdf5.h5",)},
    "keras2_theano": {**dict.fromkeys([sequential, channels_first], ("h5",)), zf_unet: ("hdf5.h5",)},
    "keras1_theano": {keras_1: ("h5", "hdf5.h5")},
}


def store(name: str, content: bytes) -> None:
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(content))


def write(build: Any, suffix: str, scratch: Path) -> None:
    if not WRITER.endswith("theano"):
        keras.backend.clear_session()
    model, name = build(), f"{WRITER}-{build.__name__}.{suffix}"
    model.set_weights([np.zeros_like(w) if w.ndim > 1 else w for w in model.get_weights()])
    if suffix in WHOLE:
        model.save(str(scratch / name))
    else:
        model.save_weights(str(scratch / name))
        if build is not zf_unet:
            store(f"{name}.json", model.to_json().encode())
    store(name, (scratch / name).read_bytes())
    model.load_weights(str(unpack(name, scratch)))
    image = seeded_image([size or SIZE[axis] for axis, size in enumerate(model.input_shape[1:])])
    image *= 255 if build in (plain, attention) else 1
    outputs = model.predict(image, verbose=0)
    output = np.concatenate(outputs, -1) if isinstance(outputs, list) else outputs
    np.savez_compressed(str(FOLDER / f"{name}.npz"), shape=image.shape[1:], output=output[0])
    print(name, output.shape, f"from {output.min():.3g} to {output.max():.3g}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for builder, suffixes in MODELS[WRITER].items():
            for ending in suffixes if builder.__name__ in (sys.argv[2:] or [builder.__name__]) else ():
                write(builder, ending, Path(folder))
