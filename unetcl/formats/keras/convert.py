"""Turns a Keras network into a Graph, one call of a layer at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.keras import activations, convolutions, norms, shaping
from unetcl.formats.keras.config import Layer, Network, Ref, call_numbers, refs
from unetcl.formats.keras.functions import FUNCTIONS
from unetcl.formats.keras.lambdas import Rule
from unetcl.formats.keras.site import FIRST, LAST, Draft, Site, Tensor, Unsupported, WrongAxes, whole
from unetcl.graph import Graph, Node, ops
from unetcl.graph.shape import Array

# What the rules raise when a setting is missing, or of the wrong type or range.
BAD_SETTINGS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_MAX_CALLS = 50_000

_IDENTITIES = """Identity Dropout SpatialDropout2D AlphaDropout FixedDropout DropConnect DropBlock2D
    GaussianNoise GaussianDropout ActivityRegularization RandomFlip RandomRotation RandomZoom
    RandomTranslation RandomContrast RandomBrightness RandomHeight RandomWidth"""


def _activation_layer(kind: str, site: Site) -> Tensor:
    return activations.LAYERS[kind](site, site.x, site.config)


def _join(kind: str, site: Site) -> Tensor:
    return shaping.combine(site, kind.lower(), site.inputs)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES.split(), lambda site: site.x),
    **{kind: partial(_activation_layer, kind) for kind in activations.LAYERS},
    **{kind: partial(_join, kind) for kind in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    "Conv2D": convolutions.conv,
    "Conv2DTranspose": convolutions.conv_transpose,
    "DepthwiseConv2D": convolutions.depthwise,
    "SeparableConv2D": convolutions.separable,
    "Dense": convolutions.dense,
    "MaxPooling2D": partial(convolutions.pool, largest=True),
    "AveragePooling2D": partial(convolutions.pool, largest=False),
    "GlobalMaxPooling2D": partial(convolutions.global_pool, largest=True),
    "GlobalAveragePooling2D": partial(convolutions.global_pool, largest=False),
    "BatchNormalization": norms.batch_norm,
    "SyncBatchNormalization": norms.batch_norm,
    "GroupNormalization": norms.group_norm,
    "InstanceNormalization": norms.instance_norm,
    "Rescaling": norms.rescaling,
    "Normalization": norms.normalization,
    "Concatenate": lambda site: shaping.concatenate(site, site.inputs, site.config.get("axis", -1)),
    "Average": shaping.average,
    "Merge": shaping.merge,
    "UpSampling2D": shaping.upsample,
    "Resizing": shaping.resizing,
    "ZeroPadding2D": partial(shaping.pad, key="padding", sign=1),
    "Cropping2D": partial(shaping.pad, key="cropping", sign=-1),
    "Reshape": lambda site: shaping.reshape(site, site.x, site.config["target_shape"]),
    "Permute": lambda site: shaping.permute(site.x, site.config["dims"]),
    "Flatten": shaping.flatten,
}


def without_multi_gpu(network: Network) -> Network:
    """The model inside `multi_gpu_model`, which slices the batch with Lambdas and joins it again."""
    models = [layer for layer in network.layers if layer.network]
    joins = [
        layer for layer in network.layers if layer.config.get("axis", layer.config.get("concat_axis")) == 0
    ]
    rest = {layer.kind for layer in network.layers if layer not in models + joins}
    if len(models) == 1 and models[0].network and joins and rest == {"InputLayer", "Lambda"}:
        return models[0].network
    return network


class Converter:
    def __init__(
        self, draft: Draft, weights: Callable[[Layer], list[Array]], rules: dict[Layer, Rule]
    ) -> None:
        self.draft, self.weights, self.rules = draft, weights, rules
        self.obstacles: dict[Layer, str] = {}
        self.errors: list[ModelError] = []  # these may only follow from an obstacle, so they come second
        self.calls = 0

    def graph(self, network: Network) -> Graph:
        image = self._input(network)
        with np.errstate(all="ignore"):  # the rules check their constants
            outputs = self._run(network, [image])
        if self.obstacles:
            raise ModelError(_obstacle_message(self.obstacles))
        if self.errors:
            raise self.errors[0]
        images = [x.name for x in outputs if x.axes != ("c",)]
        if not images:
            raise ModelError("The model gives one answer for a whole image: it is a classifier, not a U-Net.")
        self.draft.notes += [
            f"Output {x.name!r} is no image, and is left out." for x in outputs if x.axes == ("c",)
        ]
        return Graph(tuple(self.draft.nodes), tuple(images))

    def _input(self, network: Network) -> Tensor:
        names = [ref.layer for ref in network.inputs]
        if len(names) != 1:
            raise ModelError(
                f"The model has {len(names)} inputs ({', '.join(map(repr, names))}), but unetcl feeds one "
                "image. Save a model that takes only the image."
            )
        shape = {layer.name: layer for layer in network.layers}[names[0]].config.get("batch_shape")
        if shape is None or len(shape) not in (3, 4):
            raise ModelError(
                f"The model's input has shape {shape}, but unetcl runs 2-D networks, whose input is "
                "batch, height, width and channels."
            )
        axes = ("h", "w") if len(shape) == 3 else FIRST if _starts_channels_first(network) else LAST
        lengths = dict(zip(axes, shape[1:], strict=True))
        size = (whole(lengths["h"], 1), whole(lengths["w"], 1)) if lengths["h"] and lengths["w"] else None
        image = Tensor(names[0], whole(lengths.get("c", 1), 1), axes, size)
        self.draft.nodes.append(Node(image.name, ops.Input(image.channels)))
        self.draft.tensors[image.name] = image
        return image

    def _run(self, network: Network, inputs: list[Any]) -> list[Any]:
        """Convert each call once its inputs are there, in the file's order as far as that allows."""
        numbers = call_numbers(network)
        done = {(ref.layer, 0): [value] for ref, value in zip(network.inputs, inputs, strict=True)}

        def resolve(value: Any) -> Any:
            if isinstance(value, Ref):
                results = done[value.layer, numbers[value.layer, value.call]]
                return results[
                    min(value.output, len(results) - 1) if self.obstacles or self.errors else value.output
                ]
            if isinstance(value, dict):
                return {key: resolve(item) for key, item in value.items()}
            return [resolve(item) for item in value] if isinstance(value, list) else value

        waiting = [
            (layer, number, call) for layer in network.layers for number, call in enumerate(layer.calls)
        ]
        while waiting:
            later = []
            for layer, number, call in waiting:
                if all((ref.layer, numbers.get((ref.layer, ref.call))) in done for ref in refs(call)):
                    done[layer.name, number] = self._call(layer, resolve(call.args), resolve(call.kwargs))
                else:
                    later.append((layer, number, call))
            if len(later) == len(waiting):
                raise ValueError(
                    f"layer {later[0][0].name!r} reads a layer that is missing or comes after it"
                )
            waiting = later
        return resolve(network.outputs)

    def _call(self, layer: Layer, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        self.calls += 1
        if self.calls > _MAX_CALLS:
            raise ModelError(f"The model calls over {_MAX_CALLS:,} layers, far more than any U-Net.")
        inputs = _tensors([args, kwargs])
        if layer.network:
            return self._run(layer.network, inputs)
        site = Site(self.draft, layer, inputs, partial(self.weights, layer))
        try:
            if layer not in self.rules:  # first, since behind an obstacle the rule may not get that far
                activations.require_known(layer.config.get("activation"))
                if layer.kind in RULES and not all(isinstance(x, Tensor) for x in _leaves(args[:1])):
                    raise Unsupported("one of its inputs is a constant")
            elif self.weights(layer):
                raise Unsupported("it has weights, which a --lambda rule would leave unused")
            if rule := self.rules.get(layer) or RULES.get(layer.kind):
                result = rule(site)
            elif layer.kind in FUNCTIONS:
                result = FUNCTIONS[layer.kind](site, *args, **kwargs)
            else:
                raise Unsupported("its Python code is never run" if layer.kind == "Lambda" else "")
            if isinstance(result, Tensor):
                return [site.finish(result)]
            if pieces := _tensors(result):  # of a split: the last stands for the layer
                return [*pieces[:-1], site.finish(pieces[-1])]
            return [result]
        except Unsupported as reason:
            if not (isinstance(reason, WrongAxes) and any(x.guessed for x in inputs)):
                self.obstacles.setdefault(layer, str(reason))
        except ModelError as error:
            self.errors.append(error)
        except BAD_SETTINGS as error:
            self.errors.append(
                ModelError(
                    f"Layer {layer.name!r} ({layer.class_name}) has settings or weights that make no sense "
                    f"({describe(error)}). Save the model again."
                )
            )
        # Go on with a stand-in, to find every other obstacle too.
        stand_in = inputs[0] if inputs else self.draft.tensors[self.draft.nodes[0].name]
        return [replace(stand_in, guessed=True)]


def describe(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | dict):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in _leaves(item)]
    return [value]


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in _leaves(value) if isinstance(x, Tensor)]


def _starts_channels_first(network: Network) -> bool:
    """What the first layer that says so expects, unless the axes are swapped before it."""
    swapped = False
    for layer in network.walk():
        if layer.kind in ("Permute", "op:transpose"):
            swapped = not swapped
        elif data_format := layer.config.get("data_format"):
            return (data_format == "channels_first") != swapped
    return False


def _obstacle_message(obstacles: dict[Layer, str]) -> str:
    groups: dict[str, list[str]] = {}
    for layer, reason in obstacles.items():
        what = layer.kind.replace("op:", "the function ")
        groups.setdefault(f"{what}: {reason}" if reason else what, []).append(repr(layer.name))
    lines = [f"unetcl cannot run {len(obstacles)} of this model's layers:"]
    lines += [f"  {', '.join(names)} ({what})" for what, names in groups.items()]
    if name := next((layer.name for layer in obstacles if layer.kind == "Lambda"), None):
        lines.append(
            f"Say what each Lambda does: --lambda {name}=scale:1/255 for the usual x / 255, "
            f"--lambda {name}=identity, or another rule from docs/models.md."
        )
    if any(layer.kind != "Lambda" for layer in obstacles):
        lines.append(
            "docs/models.md lists what is supported. An export to ONNX may run where this file does not."
        )
    return "\n".join(lines)
