#!/usr/bin/env python3
"""Run ZF_UNET_224 in Keras, and write each layer's output in unetcl's dump format.

Needs Keras with a backend, h5py and Pillow, but not unetcl:

    unetcl infer image.png -w zf_unet_224.h5
    python scripts/export_keras_layers.py zf_unet_224.h5 image.png keras_layers
    unetcl compare results/image/cpu keras_layers
"""

import argparse
import io
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np


def build(channels: int, options: argparse.Namespace) -> Any:
    import keras
    from keras import layers

    def block(x: Any, level: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(options.width << level, 3, padding="same")(x)
            x = layers.Activation("relu")(x if options.no_batch_norm else layers.BatchNormalization()(x))
        return x

    x = image = keras.Input((None, None, channels))
    skips = []
    for level in range(5):
        skips.append(block(x, level))
        x = layers.MaxPooling2D(2)(skips[-1])
    x = block(x, 5)
    for level in reversed(range(5)):
        x = block(layers.Concatenate()([layers.UpSampling2D(2)(x), skips[level]]), level)
    x = layers.Conv2D(options.classes, 1)(layers.SpatialDropout2D(0.2)(x))
    x = layers.Activation("sigmoid")(layers.BatchNormalization()(x) if options.head_batch_norm else x)
    model = keras.Model(image, x)
    model.load_weights(str(options.weights))
    return keras.Model(image, [layer.output for layer in model.layers[1:]])


def network_input(path: Path) -> Any:
    """1×H×W×C: BGR, x / 256 - 0.5, and reflected at the right and bottom up to a multiple of 32."""
    if path.suffix == ".npy":
        return np.load(path).transpose(0, 2, 3, 1)
    from PIL import Image

    x = np.asarray(Image.open(path).convert("RGB"), np.float32)[..., ::-1] / 256 - 0.5
    return np.pad(x, [(0, -x.shape[0] % 32), (0, -x.shape[1] % 32), (0, 0)], "reflect")[None]


def layer_names(weights: Path, model: Any) -> list[str]:
    """The file's own names, which unetcl uses too, where it has one for each layer."""
    with h5py.File(weights, "r") as file:
        names = list(file.get("model_weights", file).attrs.get("layer_names", []))
    if len(names) != len(model.layers):
        names = [layer.name for layer in model.layers]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path, help="a Keras .h5 file")
    parser.add_argument("image", type=Path, help="an 8-bit image, or the input.npy that `unetcl infer` wrote")
    parser.add_argument("folder", type=Path, help="a new or empty folder for NNN_<layer>.npy (NCHW float32)")
    parser.add_argument("--width", type=int, default=32, help="filters of the first block (default: 32)")
    parser.add_argument("--classes", type=int, default=1, help="output channels (default: 1)")
    parser.add_argument("--no-batch-norm", action="store_true", help="the variant without batch norm")
    parser.add_argument("--head-batch-norm", action="store_true", help="the one with it before the sigmoid")
    options = parser.parse_args()
    for path in options.weights, options.image:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is in use; name a new or empty folder")

    x = network_input(options.image)
    model = build(x.shape[-1], options)
    tensors = [x, *model.predict(x, verbose=0)]
    options.folder.mkdir(parents=True, exist_ok=True)
    for number, (name, tensor) in enumerate(zip(layer_names(options.weights, model), tensors, strict=True)):
        path = options.folder / f"{number:03d}_{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}.npy"
        np.save(buffer := io.BytesIO(), np.ascontiguousarray(tensor.transpose(0, 3, 1, 2), np.float32))
        path.write_bytes(buffer.getbuffer())  # saving to the path itself can hide a full disk
    print(f"Wrote {len(tensors)} layers to {options.folder}")


if __name__ == "__main__":
    main()
