"""An ONNX file and its arrays. No size that it declares is believed before it is checked."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from unetcl.errors import ModelError
from unetcl.graph.shape import Array

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


def text(value: str | bytes) -> str:
    """Protobuf hands out bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.external: dict[tuple[str, int, int], bytes] = {}
        content = path.read_bytes()
        try:
            self.model = onnx.ModelProto.FromString(content)
        except (DecodeError, UnicodeDecodeError):
            raise self.damaged("it is cut short, or is no ONNX model") from None
        if not self.model.graph.node or not self.model.graph.output:
            raise self.damaged("it holds no layers, or no outputs")
        if not self.model.opset_import and self.model.ir_version >= 3:
            raise self.damaged("it names no opset, so it may be cut short")
        self.size = len(content)

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.path.name} is damaged: {reason}. Download or export it again.")

    def array(self, tensor: TensorProto) -> Array:
        """The tensor's values; 16-bit floats become float32."""
        try:
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            if min(tensor.dims, default=0) < 0 or dtype.hasobject:
                raise ValueError
            if tensor.data_location == TensorProto.EXTERNAL:
                data = self._external_data(tensor, math.prod(tensor.dims) * dtype.itemsize)
                tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            if math.prod(tensor.dims) > 4 * self.size:
                raise ValueError
            values = numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError):
            found = f"shape {list(tensor.dims)} and type {tensor.data_type}"
            raise self.damaged(
                f"array {tensor.name!r} does not hold the numbers that {found} declare"
            ) from None
        narrow = tensor.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        return values.astype(np.float32) if narrow else values

    def _external_data(self, tensor: TensorProto, length: int) -> bytes:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        if (key := (location, offset, length)) in self.external:
            return self.external[key]
        path = self._beside(location)
        size = path.stat().st_size
        if offset < 0 or offset + length > size or int(entries.get("length") or length) != length:
            raise self.damaged(
                f"array {tensor.name!r} needs bytes {offset} to {offset + length} of {location!r}, "
                f"which has {size}"
            )
        if length + sum(len(data) for (name, *_), data in self.external.items() if name == location) > size:
            raise self.damaged(f"its arrays overlap in {location!r}")
        with path.open("rb") as stream:
            stream.seek(offset)
            self.external[key] = stream.read(length)
        self.size += length
        return self.external[key]

    def _beside(self, location: str) -> Path:
        # In a download cache the model and its data are both links into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        try:
            path = (self.path.parent / location).resolve()
            inside = any(path.is_relative_to(folder) for folder in folders)
            if inside and path.is_file():
                return path
        except (OSError, RuntimeError):  # a name that is too long, or a loop of links
            inside = True
        problem = "is missing" if inside else "lies outside the model's folder, and so is not read"
        raise ModelError(
            f"{self.path.name} keeps its weights in {location!r}, which {problem}. "
            "Put that file beside the model, or export the model as one file."
        )

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self.array(value)
        return text(value) if isinstance(value, bytes) else value
