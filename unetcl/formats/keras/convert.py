"""Turns a Keras network into a Graph, one call of a layer at a time."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.keras import activations, convolutions, norms, shaping
from unetcl.formats.keras.arguments import call_function
from unetcl.formats.keras.config import Layer, Network, Ref, call_numbers, refs
from unetcl.formats.keras.functions import FUNCTIONS
from unetcl.formats.keras.inputs import add_inputs
from unetcl.formats.keras.lambdas import FORMS, Rule
from unetcl.formats.keras.settings import check_settings, refuse_unknown
from unetcl.formats.keras.site import Draft, Site, Tensor, Unsupported, WrongAxes
from unetcl.formats.notices import AttentionError
from unetcl.graph import Graph
from unetcl.graph.shape import Array

# What the rules raise when a setting is missing, or of the wrong type or range.
BAD_SETTINGS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_MAX_CALLS = 50_000

# These do nothing at inference. But for the first two, they are random in training mode.
_IDENTITIES = """Identity ActivityRegularization Dropout SpatialDropout2D SpatialDropout3D AlphaDropout
    FixedDropout DropConnect DropBlock2D DropBlock3D GaussianNoise GaussianDropout RandomFlip RandomRotation
    RandomZoom RandomTranslation RandomContrast RandomBrightness RandomHeight RandomWidth"""
_ATTENTION = re.compile(
    r"(MultiHead|Additive|Group\w*Query)?Attention|Dot|op:(matmul|einsum|batch(dot|matmul\w*)|\w*attention)"
)


def _identity(kind: str, site: Site) -> Tensor:
    if site.training and kind not in _IDENTITIES.split()[:2]:
        site.draft.notes.append(
            f"The model calls {kind} with training=True, so Keras's results are random. unetcl leaves it out."
        )
    return site.x


def _activation_layer(kind: str, site: Site) -> Tensor:
    return activations.LAYERS[kind](site, site.x, site.config)


def _join(kind: str, site: Site) -> Tensor:
    return shaping.combine(site, kind.lower(), site.inputs)


_FOR_EITHER_RANK: dict[str, Rule] = {
    "Conv{}D": convolutions.conv,
    "Conv{}DTranspose": convolutions.conv_transpose,
    "MaxPooling{}D": partial(convolutions.pool, largest=True),
    "AveragePooling{}D": partial(convolutions.pool, largest=False),
    "AdaptiveMaxPooling{}D": partial(convolutions.adaptive_pool, largest=True),
    "AdaptiveAveragePooling{}D": partial(convolutions.adaptive_pool, largest=False),
    "GlobalMaxPooling{}D": partial(convolutions.global_pool, largest=True),
    "GlobalAveragePooling{}D": partial(convolutions.global_pool, largest=False),
    "UpSampling{}D": shaping.upsample,
    "ZeroPadding{}D": partial(shaping.pad, key="padding", sign=1),
    "Cropping{}D": partial(shaping.pad, key="cropping", sign=-1),
}
RULES: dict[str, Rule] = {
    **{kind: partial(_identity, kind) for kind in _IDENTITIES.split()},
    **{kind: partial(_activation_layer, kind) for kind in activations.LAYERS},
    **{kind: partial(_join, kind) for kind in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    **{kind.format(rank): rule for kind, rule in _FOR_EITHER_RANK.items() for rank in (2, 3)},
    "DepthwiseConv2D": convolutions.depthwise,
    "SeparableConv2D": convolutions.separable,
    "Dense": convolutions.dense,
    "BatchNormalization": norms.batch_norm,
    "SyncBatchNormalization": norms.batch_norm,
    "GroupNormalization": norms.group_norm,
    "InstanceNormalization": norms.instance_norm,
    "LayerNormalization": norms.layer_norm,
    "Rescaling": norms.rescaling,
    "Normalization": norms.normalization,
    "Concatenate": lambda site: shaping.concatenate(site, site.inputs, site.config.get("axis", -1)),
    "Average": shaping.average,
    "Merge": shaping.merge,
    "Resizing": shaping.resizing,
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
        self.on_pixels: set[Layer] = set()  # the layers that read nothing but an input
        self.images: list[Tensor | None] = []
        self.calls = 0

    def graph(self, network: Network) -> Graph:
        self.images = add_inputs(self.draft, network)
        with np.errstate(all="ignore"):  # the rules check their constants
            outputs = self._run(network, self.images, training=False)
        if self.obstacles:
            raise ModelError(_obstacle_message(self.obstacles, self.on_pixels))
        if self.errors:
            raise self.errors[0]
        images = [x.name for x in outputs if x.axes != ("c",)]
        if not images:
            raise ModelError("The model gives one answer for a whole image: it is a classifier, not a U-Net.")
        self.draft.notes += [
            f"Output {x.name!r} is no image, and is left out." for x in outputs if x.axes == ("c",)
        ]
        return Graph(tuple(self.draft.nodes), tuple(images))

    def _run(self, network: Network, inputs: list[Any], training: bool) -> list[Any]:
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
                    args, kwargs = resolve(call.args), resolve(call.kwargs)
                    done[layer.name, number] = self._call(layer, args, kwargs, training)
                else:
                    later.append((layer, number, call))
            if len(later) == len(waiting):
                raise ValueError(
                    f"layer {later[0][0].name!r} reads a layer that is missing or comes after it"
                )
            waiting = later
        return resolve(network.outputs)

    def _call(self, layer: Layer, args: list[Any], kwargs: dict[str, Any], training: bool) -> list[Any]:
        self.calls += 1
        if self.calls > _MAX_CALLS:
            raise ModelError(f"The model calls over {_MAX_CALLS:,} layers, far more than any U-Net.")
        inputs = _tensors([args, kwargs])
        if kwargs.get("training") is not None:  # the innermost call that says it decides
            training = bool(kwargs["training"])
        if layer.network:
            return self._run(layer.network, inputs, training)
        if _ATTENTION.fullmatch(layer.kind) and len(inputs) > 1 and layer not in self.rules:
            raise AttentionError.at(f"layer {layer.name!r}")
        if len(inputs) == 1 and inputs[0] in self.images:
            self.on_pixels.add(layer)
        site = Site(self.draft, layer, inputs, partial(self.weights, layer), training)
        try:
            if layer not in self.rules:  # first, since behind an obstacle the rule may not get that far
                activations.require_known(layer.config.get("activation"))
                if layer.kind in RULES:
                    _check(layer, self.draft.image.rank, args, kwargs)
            elif self.weights(layer):
                raise Unsupported("it has weights, which a --lambda rule would leave unused")
            if rule := self.rules.get(layer) or RULES.get(layer.kind):
                result = rule(site)
            elif layer.kind in FUNCTIONS:
                result = call_function(FUNCTIONS[layer.kind], site, args, kwargs)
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
        return [replace(inputs[0] if inputs else self.draft.image, guessed=True)]


def describe(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | dict):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in _leaves(item)]
    return [value]


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in _leaves(value) if isinstance(x, Tensor)]


def _check(layer: Layer, rank: int, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Refuses a call of a layer that has a rule, if it holds anything that the rule does not know."""
    if (own := re.search("([23])D", layer.kind)) and int(own[1]) != rank:
        raise Unsupported(f"it is {own[1]}-D, in a {rank}-D network")
    if not all(isinstance(x, Tensor) for x in _leaves(args)):
        raise Unsupported("one of its inputs is a constant")
    given = {key: x for key, x in kwargs.items() if any(leaf is not None for leaf in _leaves(x))}
    refuse_unknown("call argument", given, ("inputs", "training"))
    if layer.kind not in _IDENTITIES.split():
        check_settings(layer.kind, layer.config)


def _obstacle_message(obstacles: dict[Layer, str], on_pixels: set[Layer]) -> str:
    groups: dict[str, list[str]] = {}
    for layer, reason in obstacles.items():
        what = layer.kind.replace("op:", "the function ")
        groups.setdefault(f"{what}: {reason}" if reason else what, []).append(repr(layer.name))
    lines = [f"unetcl cannot run {len(obstacles)} of this model's layers:"]
    lines += [f"  {', '.join(names)} ({what})" for what, names in groups.items()]
    if lambdas := [layer for layer in obstacles if layer.kind == "Lambda"]:
        name = lambdas[0].name
        lines.append(
            f"Look up what each Lambda does in the code that built the model, and say so with "
            f"--lambda {name}=RULE. A rule is {FORMS}."
        )
        if lambdas[0] in on_pixels:
            lines.append(
                f"{name!r} reads the image itself. If it is x / 255, give --lambda {name}=scale:1/255."
            )
    if len(lambdas) < len(obstacles):
        lines.append(
            "docs/models.md lists what is supported. An export to ONNX may run where this file does not."
        )
    return "\n".join(lines)
