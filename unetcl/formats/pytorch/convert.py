"""From a module to a checked Source."""

import contextlib
import copy
import operator
import re
import reprlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unetcl.errors import InputError, ModelError
from unetcl.formats.notices import AttentionError
from unetcl.formats.onnx.reader import read
from unetcl.formats.pytorch import Signature
from unetcl.formats.pytorch.check import check, named_outputs
from unetcl.formats.pytorch.export import EXPORTERS, traced
from unetcl.formats.source import Source
from unetcl.formats.training_size import frozen_pool
from unetcl.graph.geometry import Geometry
from unetcl.graph.shape import Size

Shapes = Sequence[tuple[int, ...]]  # each input's channels and size
_MOST_CHANNELS = 64  # that a network is guessed to take


def convert_module(module: Any, shape: Any) -> Source:
    if not isinstance(module, torch.nn.Module):
        advice = " Build the network, and load the state dict into it first." * isinstance(module, dict)
        raise InputError(
            f"The module is given as {type(module).__name__}, but must be a torch.nn.Module.{advice}"
        )
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    return _convert(module, _shapes(shape), getattr(module, "original_name", type(module).__name__), "module")


def convert_script(path: Path, signature: Signature | None, size: Size) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            module = torch.jit.load(path, map_location="cpu")
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"PyTorch {torch.__version__} cannot load {path.name}: {_gist(error)}") from None
    shapes, layouts = signature or (_guessed_shapes(module, size, path.name), ())
    if not all(layout.startswith("bc") for layout in layouts):
        with _for_inference(module) as module:
            _run(laid_out := _LaidOut(module, layouts), example := _example(shapes, 0), path.stem)
            module = traced(laid_out, example)  # the exporter takes no script inside a plain module
    return _convert(module, shapes, path.stem, "TorchScript")


class _LaidOut(torch.nn.Module):
    """Takes the batch and the channels first, for a module that has them elsewhere or lacks them."""

    def __init__(self, module: Any, layouts: Sequence[str]) -> None:
        super().__init__()
        self.module, self.layouts = module, layouts

    def forward(self, *inputs: Any) -> Any:
        moved = []
        for x, layout in zip(inputs, self.layouts, strict=True):
            own, absent = "bc" + re.sub("[bc]", "", layout), [axis for axis in "bc" if axis not in layout]
            x = x.permute([own.index(axis) for axis in [*absent, *layout]])
            moved.append(x[(0,) * len(absent)] if absent else x)
        return self.module(*moved)


def _shapes(shape: Any) -> Shapes:
    try:
        several = shape if isinstance(shape[0], Sequence) else [shape]
        shapes = [tuple(map(operator.index, one)) for one in several]
    except (TypeError, LookupError):
        shapes = []
    if len({one[1:] for one in shapes}) != 1 or len(shapes[0]) not in (3, 4) or min(map(min, shapes)) < 1:
        raise InputError(
            f"The shape is {reprlib.repr(shape)}, but must be (channels, height, width) or (channels, "
            "depth, height, width), with no batch axis. For several inputs, give a list of shapes that "
            "differ only in their channels."
        )
    return shapes


def _guessed_shapes(module: Any, size: Size, name: str) -> Shapes:
    """TorchScript keeps no shapes. The channels are the first count at which the module runs."""
    count = sum(not argument.has_default_value() for argument in module.forward.schema.arguments[1:])
    kernels = [weights.shape[1] for weights in module.parameters() if weights.ndim == 2 + len(size)]
    guesses = [n // parts for n in kernels for parts in (1, count or 1) if parts <= n <= _MOST_CHANNELS]
    candidates = [[(channels, *size)] * (count or 1) for channels in dict.fromkeys([*guesses, 1, 3, 2, 4])]
    failures = []
    with _for_inference(module) as runnable:
        for shapes in candidates:
            try:
                runnable(*_example(shapes, 0))
                return shapes
            except (RuntimeError, torch.jit.Error) as error:
                failures.append(_gist(error))
    raise InputError(
        f"{name} does not run on an input of {'×'.join(map(str, candidates[0][0]))}, nor with other "
        f"channels: {failures[0]} Give a --size that it takes: HxW, or DxHxW for a 3-D network."
    )


def _example(shapes: Shapes, seed: int) -> tuple[Any, ...]:
    random = torch.Generator().manual_seed(seed)
    return tuple(torch.rand(1, *shape, generator=random) for shape in shapes)


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[Any]:
    """The module in float32 on the CPU. The caller's own is left as it was found.

    One that is in training mode as a whole was never switched. Layers that alone are in it are meant so.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if any(x.device.type != "cpu" or (x.is_floating_point() and x.dtype != torch.float32) for x in tensors):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    training = [
        layer for layer in module.modules() if getattr(layer, "training", False)
    ]  # a frozen one has none
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.no_grad():
        try:
            for layer in training if module in training else ():
                layer.training = False
            yield module
        finally:
            for layer in training:
                layer.training = True
            for buffer, before in buffers:
                buffer.copy_(before)


def _convert(module: Any, shapes: Shapes, name: str, kind: str) -> Source:
    with _for_inference(module) as module, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, re.sub(r"\W", "_", name[:80]))  # the reader's messages name the file
        source = _first_that_matches(module, shapes, name, path)
    return replace(source, format=f"PyTorch {torch.__version__} {kind}", trained_size=shapes[0][1:])


def _first_that_matches(module: Any, shapes: Shapes, name: str, path: Path) -> Source:
    sample = _example(shapes, 1)  # not the traced input, whose values a trace may keep
    expected = _run(module, sample, name)
    inputs = [f"input_{number}" for number in range(len(shapes))] if shapes[1:] else ["input"]
    best, refusal, failure = None, None, None
    for export in EXPORTERS:
        try:
            export(module, _example(shapes, 0), path, inputs, list(expected))
        except Exception as error:  # of the user's code, or of any part of the exporter
            failure = failure or ModelError(f"PyTorch cannot export {name} to ONNX: {_gist(error)}")
            continue
        try:
            source = replace(read(path), name=name)
            tied = Geometry.of(source.graph, source.trained_size).fixed_size
            check(source, module, sample, expected)
        except AttentionError:
            raise  # no other exporter would do without it
        except ModelError as error:
            refusal = error
            continue
        # Where a trace froze a size among free ones, the reader sees through it once all are fixed.
        if source.trained_size or not (tied or frozen_pool(source.graph, shapes[0][1:])):
            return source
        best = source
    if best:
        return best
    raise refusal or failure or AssertionError


def _run(module: Any, inputs: tuple[Any, ...], name: str) -> dict[str, Any]:
    try:
        outputs = named_outputs(module(*(x.clone() for x in inputs)))
    except Exception as error:
        shapes = " and ".join("×".join(map(str, x.shape)) for x in inputs)
        raise InputError(
            f"{name} does not run on an input of {shapes}: {_gist(error)} Give a shape that it takes, "
            "with no batch axis, and one shape for each of its inputs."
        ) from error
    if not outputs:
        raise ModelError(f"{name} returns no tensor.")
    return outputs


def _gist(error: BaseException) -> str:
    """The last line of the first cause: PyTorch's messages are long, and end on the reason."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return (lines[-1] if "TorchScript" in lines[0] else lines[0])[:300].rstrip(".") + "."
