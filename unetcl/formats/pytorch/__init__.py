"""PyTorch modules and TorchScript, through PyTorch's own ONNX exporter. Both are code, and both are run.

This module imports without PyTorch; the others need it.
"""

import importlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unetcl.errors import InputError, ModelError
from unetcl.formats.source import Source
from unetcl.graph.shape import Size


class Trust(NamedTuple):
    """The user's word that a file's code may run. It is no read option, since runs store and replay those."""

    size: Size = ()  # that TorchScript takes; a package says its own


class Signature(NamedTuple):
    """How a package calls its network."""

    shapes: Sequence[tuple[int, ...]]  # each input's channels and size
    layouts: Sequence[str]  # each input's axes, such as "bcyx" or "yxc"


def read_module(module: Any, shape: Any) -> Source:
    """A live module. `shape` is its input's channels and size, or a list of those for several inputs."""
    _require("A PyTorch module")
    from unetcl.formats.pytorch.convert import convert_module

    return convert_module(module, shape)


def read_torchscript(path: Path, signature: Signature | None = None, size: Size = ()) -> Source:
    """Runs the file's code. Without a signature it needs a size."""
    if not signature and len(size) < 2:
        unsaid = "whether it is 2-D or 3-D, so one number is too few" if size else "what size it takes"
        raise InputError(f"{path} does not say {unsaid}. Give --size HxW, or DxHxW for a volume.")
    _require(f"{path.name} is TorchScript, which")
    from unetcl.formats.pytorch.convert import convert_script

    return convert_script(path, signature, size)


def untrusted(path: Path, *, sized: bool = False) -> ModelError:
    """For TorchScript that the user has not vouched for. A package is `sized`: it says its input's size."""
    size = "" if sized else " --size HxW (or DxHxW), with a size that the model takes"
    return ModelError(
        f"{path} holds TorchScript, which is a program, so it is not run unasked. If you trust its source, "
        f"convert it once, where PyTorch is installed: unetcl extract-weights {shlex.quote(str(path))} "
        f"--trust-code{size}"
    )


def _require(subject: str) -> None:
    for package in "torch", "onnx":
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ModelError(
                f"{subject} is converted by PyTorch's ONNX exporter, but {package} cannot be imported "
                f'({error}). Install the torch extra: pip install "unetcl[torch]"'
            ) from None
