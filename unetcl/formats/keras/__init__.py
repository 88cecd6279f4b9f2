"""Reads the model files of Keras 1, 2 and 3 with h5py alone. No code that a file holds is ever run."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats import zf_unet
from unetcl.formats.keras import dialect
from unetcl.formats.keras.bare import read_bare
from unetcl.formats.keras.config import Layer, Network, is_network, parse_network
from unetcl.formats.keras.convert import BAD_SETTINGS, Converter, describe, without_multi_gpu
from unetcl.formats.keras.files import KerasFile, open_keras, read_architecture
from unetcl.formats.keras.inputs import takes_whole_numbers
from unetcl.formats.keras.lambdas import user_rules
from unetcl.formats.keras.matching import match_weights
from unetcl.formats.keras.site import Draft
from unetcl.formats.keras.stored import Stored, stored_layers
from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import ReadOptions, Source
from unetcl.graph import Graph, ops
from unetcl.graph.shape import Array

_ZF = Recipe(Preprocessing("zf", "bgr"))
_LARGEST_ARCHITECTURE = 16 << 20  # bytes; a data set's annotations are JSON too
_CSBDEEP = (
    "holds the settings of StarDist or CSBDeep, and lists no layers. Load the model with that library, "
    "save its network with model.keras_model.save('model.h5'), and give that file."
)


def read_keras(path: Path, options: ReadOptions) -> Source:
    """A whole model, or weights with `options.architecture`, or weights of the ZF_UNET family."""
    with open_keras(path) as file:
        stored = stored_layers(file)
        config = read_architecture(options.architecture) if options.architecture else file.config
        if config is None:
            return _read_weights(path, file, stored, options)
        where = options.architecture or path.name
        if _is_csbdeep(config):
            raise ModelError(f"{where} {_CSBDEEP}")
        if not is_network(config):
            raise ModelError(
                f"{where} lists no layers. It must describe a functional or Sequential Keras model: one that "
                "is a Python class keeps its architecture in code, so export that to ONNX."
            )
        try:
            return _read_model(path, file, stored, config, options)
        except (*BAD_SETTINGS, RecursionError) as error:
            raise ModelError(
                f"The architecture in {where} is damaged ({describe(error)}). Save the model again."
            ) from None


def _read_weights(path: Path, file: KerasFile, stored: list[Stored], options: ReadOptions) -> Source:
    theano = dialect.is_theano(file, stored)
    graph = read_bare(file, stored, theano if options.flip_kernels is None else options.flip_kernels)
    if graph is None:
        raise ModelError(
            f"{path.name} holds weights but no architecture, and they are not a ZF_UNET's. "
            f"{_architecture_advice(path.parent, stored)}"
        )
    notes = _flip_notes(theano, options)
    published = zf_unet.is_zf_unet(graph)
    if not published:
        notes.append(
            f"{path.name} holds no architecture. It is read as a ZF_UNET of another depth, with ReLUs and a "
            "sigmoid; if it is not, give --architecture."
        )
    size = zf_unet.SIZE if published else None
    return Source(_stem(path), graph, _format(file.version, "weights"), "", _ZF, size, tuple(notes))


def _architecture_advice(folder: Path, stored: list[Stored]) -> str:
    """Offers a file beside the weights only if they fit it."""
    advice = "Save what Keras's model.to_json() returns as model.json, and give --architecture model.json"
    for path in sorted(folder.glob("*.json")):
        with suppress(ModelError, OSError, RecursionError, *BAD_SETTINGS):
            config: Any = (
                read_architecture(str(path)) if path.stat().st_size < _LARGEST_ARCHITECTURE else None
            )
            if _is_csbdeep(config):
                advice = f"{path.name} beside it {_CSBDEEP}"
            elif is_network(config):
                match_weights(without_multi_gpu(parse_network(config)), stored)
                return f"{path.name} beside it fits them: give --architecture {shlex.quote(str(path))}"
    return advice


def _is_csbdeep(config: Any) -> bool:
    return isinstance(config, dict) and config.keys() >= {"n_dim", "n_channel_in"}


def _read_model(
    path: Path, file: KerasFile, stored: list[Stored], config: Any, options: ReadOptions
) -> Source:
    whole = parse_network(config)
    network = without_multi_gpu(whole)
    theano = dialect.is_theano(file, stored, config.get("backend", ""))
    version = str(config.get("keras_version", file.version))
    draft = Draft(dialect.detect(network, version, theano, options.flip_kernels))
    weights = _Weights(file, whole, network, stored)
    graph = Converter(draft, weights.of, user_rules(network, options.lambdas)).graph(network)
    return Source(
        _stem(path),
        graph,
        _format(version, "weights and architecture" if options.architecture else "model"),
        recipe=_ZF
        if zf_unet.is_zf_unet(graph)
        else Recipe(Preprocessing("none" if _rescales(graph) or takes_whole_numbers(network) else "unit")),
        trained_size=draft.image.size,
        notes=(*_flip_notes(theano, options), *dict.fromkeys(draft.notes)),
    )


class _Weights:
    """Reads each layer's weights once. A mismatch is raised on use, so that unsupported layers come first."""

    def __init__(self, file: KerasFile, whole: Network, network: Network, stored: list[Stored]) -> None:
        self.file, self.arrays = file, dict[Layer, list[Array]]()
        self.found: dict[Layer, Stored] = {}
        self.mismatch: ModelError | None = None
        for candidate in dict.fromkeys([network, whole]):  # the weights may or may not be the wrapper's
            try:
                self.found, self.mismatch = match_weights(candidate, stored), None
                break
            except ModelError as error:
                self.mismatch = error

    def of(self, layer: Layer) -> list[Array]:
        if self.mismatch:
            raise self.mismatch
        if layer not in self.arrays:
            # A layer that two nested models share is stored with the first.
            twins = (item for other, item in self.found.items() if other.config == layer.config)
            stored = self.found.get(layer) or next(twins, Stored(layer.name))
            self.arrays[layer] = [self.file.array(dataset, layer.name) for dataset in stored.datasets]
        return self.arrays[layer]


def _stem(path: Path) -> str:
    return path.stem.removesuffix(".weights") or path.stem


def _format(version: str, content: str) -> str:
    return " ".join(filter(None, ["Keras", version[:20], content]))


def _flip_notes(theano: bool, options: ReadOptions) -> list[str]:
    if theano and options.flip_kernels is None:
        return ["Theano wrote these weights, so their kernels are flipped. --no-flip-kernels turns that off."]
    return []


def _rescales(graph: Graph) -> bool:
    """Whether the first layer that changes values is made for raw pixels, rather than for 0 to 1."""
    for node in graph:
        match node.op:
            case ops.Input() | ops.Identity() | ops.Channels() | ops.Concat() | ops.Resize() | ops.Pad():
                continue
            case ops.Affine(scale=scale, shift=shift):
                return bool(np.abs(scale).max() < 1 or (np.abs(shift) > 2 * np.abs(scale)).any())
            case ops.BatchNorm(rmean=mean):
                return bool(mean.max() > 2)
        break
    return False
