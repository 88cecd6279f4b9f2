"""The ways in which PyTorch can write a module as ONNX."""

import contextlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unetcl.formats.pytorch.check import named_outputs

_OPSET = 17
_STDOUT = 1
_ADAPTIVE = {
    f"aten::adaptive_{short}_pool{rank}d": kind
    for short, kind in (("avg", "Average"), ("max", "Max"))
    for rank in (2, 3)
}
_exporting = threading.Lock()  # the exporters keep their state in globals

Exporter = Callable[[Any, tuple[Any, ...], Path, list[str], list[str]], None]


def _trace(
    module: Any, example: tuple[Any, ...], path: Path, inputs: list[str], outputs: list[str], free: bool
) -> None:
    sizes = {axis: f"size_{axis}" for axis in range(2, example[0].ndim)}
    if isinstance(module, torch.jit.ScriptModule) and _returns_container(module):
        module = traced(_Flat(module), example)
    with _quiet(), _adaptive_pools():
        torch.onnx.export(
            module,
            example,
            str(path),
            dynamo=False,
            opset_version=_OPSET,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=dict.fromkeys(inputs, sizes) if free else None,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
        )


def _returns_container(script: Any) -> bool:
    return bool(re.search("List|Dict", script.forward.schema.returns[0].type.annotation_str))


class _Flat(torch.nn.Module):
    """The exporter takes a script's tuples apart, but not its lists and dictionaries."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(named_outputs(self.module(*inputs)).values())


def _compile(
    module: Any, example: tuple[Any, ...], path: Path, inputs: list[str], outputs: list[str]
) -> None:
    with _quiet():
        if isinstance(module, torch.jit.ScriptModule):
            module = _unrolled(module, example)
        torch.onnx.export(
            module, example, path, dynamo=True, input_names=inputs, output_names=outputs, verbose=False
        )


def traced(module: Any, example: tuple[Any, ...]) -> Any:
    with _quiet():
        return torch.jit.trace(module, example, check_trace=False, strict=False)


def _unrolled(script: Any, example: tuple[Any, ...]) -> Any:
    """A module of the ops that TorchScript runs for this input, without its lists, loops and branches."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.jit.optimized_execution(False):  # ops that it had fused would not be seen
        # A trace holds its sizes as tensors, and reads numbers from them. The check shows if pixels are read.
        module = make_fx(lambda *inputs: script(*inputs), _error_on_data_dependent_ops=False)(*example)
    for node in module.graph.nodes:
        # The exporter writes a Resize for the form that Python calls, and look-ups of pixels for this one.
        if resize := re.fullmatch(r"aten\.(_?upsample_(nearest)?\w+)\.default", str(node.target)):
            node.target = getattr(torch.ops.aten, resize[1]).vec
            node.args = *node.args[: 2 if resize[2] else 3], None
        elif node.target == torch.ops.aten._convolution.default:  # as a trace calls it, with flags for cuDNN
            node.target, node.args = torch.ops.aten.convolution.default, node.args[:9]
    module.recompile()
    return module.eval()


# The best first. A trace with free sizes follows the module's own arithmetic on them, and so matches it at
# other sizes too. The newer exporter is ten times as slow, but knows more ops.
EXPORTERS: list[Exporter] = [partial(_trace, free=True), partial(_trace, free=False), _compile]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of all that a trace might miss; the result is checked instead. On a failure their
    C++ prints the whole graph, past `sys.stdout`."""
    with _exporting, warnings.catch_warnings(), open(os.devnull, "w") as nowhere:
        warnings.simplefilter("ignore")
        print(end="", flush=True)
        saved = os.dup(_STDOUT)
        os.dup2(nowhere.fileno(), _STDOUT)
        try:
            with contextlib.redirect_stdout(nowhere):
                yield
        finally:
            os.dup2(saved, _STDOUT)
            os.close(saved)


@contextlib.contextmanager
def _adaptive_pools() -> Iterator[None]:
    """ONNX has no adaptive pooling, so the exporter would freeze its windows or give up."""
    for name, kind in _ADAPTIVE.items():
        torch.onnx.register_custom_op_symbolic(name, partial(_adaptive_pool, kind), _OPSET)
    try:
        yield
    finally:
        for name in _ADAPTIVE:
            torch.onnx.unregister_custom_op_symbolic(name, _OPSET)


def _adaptive_pool(kind: str, graph: Any, x: Any, size: Any) -> Any:
    results = graph.op(f"unetcl::Adaptive{kind}Pool", x, size, outputs=2)  # a maximum comes with its indices
    if lengths := x.type().varyingSizes():  # later ops ask for the rank
        for result in results:
            result.setType(x.type().with_sizes([*lengths[:2], *[None] * len(lengths[2:])]))
    return results if kind == "Max" else results[0]
