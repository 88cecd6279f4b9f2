"""Reads ONNX models. This module imports without the `onnx` package; the others need it."""

from pathlib import Path

from unetcl.errors import ModelError
from unetcl.formats.source import ReadOptions, Source


def read_onnx(path: Path, options: ReadOptions) -> Source:
    """An ONNX file says all that is needed, so no option applies to it."""
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ModelError(
            f"{path.name} is an ONNX model, but the onnx package cannot be imported ({error}). "
            'Install the onnx extra: pip install "unetcl[onnx]"'
        ) from None
    from unetcl.formats.onnx.reader import read

    return read(path)
