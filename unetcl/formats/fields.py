"""Typed access to the JSON or YAML that another program wrote, with errors that name the field."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from unetcl.errors import ModelError
from unetcl.formats import typed_json

_REQUIRED: Any = object()
_LARGEST_JSON = 64 << 20  # nnU-Net's dataset.json may list every training file


class Field:
    """A value, the file that it is from, and its path there."""

    def __init__(self, value: Any, file: str, path: str = "") -> None:
        self.value, self._file, self._path = value, file, path

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: Any) -> "Field":
        """A missing entry is false, and is an error once its value is asked for without a default."""
        value = self._typed(dict, "a table", {}).get(key)
        return Field(value, self._file, f"{self._path}.{key}".lstrip("."))

    def __iter__(self) -> Iterator["Field"]:
        items = self._typed(list, "a list", [])
        return (Field(item, self._file, f"{self._path}[{index}]") for index, item in enumerate(items))

    def items(self) -> list[tuple[str, "Field"]]:
        return [(str(key), self[key]) for key in self._typed(dict, "a table")]

    def holding(self, value: Any) -> "Field":
        return Field(value, self._file, self._path)

    def refuse(self, wanted: str) -> NoReturn:
        # A table or a list is not spelled out: YAML's aliases can make a small one vast.
        kinds = {dict: "a table", list: "another list", type(None): "missing"}
        found = kinds.get(type(self.value)) or repr(self.value)[:60]
        raise ModelError(
            f"In {self._file}, {self._path or 'the top level'} is {found}, but must be {wanted}."
        )

    def _typed(self, kind: Any, wanted: str, default: Any = _REQUIRED) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        return self.value if isinstance(self.value, kind) else self.refuse(wanted)

    def text(self, default: Any = _REQUIRED) -> str:
        return self._typed(str, "text", default)

    def flag(self, default: Any = _REQUIRED) -> bool:
        return self._typed(bool, "true or false", default)

    def number(self, default: Any = _REQUIRED, above: float = -math.inf) -> float:
        """YAML 1.1 reads 1e-6 as text."""
        if self.value is None and default is not _REQUIRED:
            return default
        wanted = "a number" if above == -math.inf else f"a number above {above:g}"
        try:
            number = float(self._typed(int | float | str, wanted))
        except (ValueError, OverflowError):
            self.refuse(wanted)
        return number if above < number < math.inf else self.refuse(wanted)

    def count(self, default: Any = _REQUIRED, least: int = 0, most: int = 1 << 20) -> int:
        if self.value is None and default is not _REQUIRED:
            return default
        number = self.number()
        return (
            int(number)
            if number % 1 == 0 and least <= number <= most
            else self.refuse(f"a whole number from {least} to {most}")
        )

    def each(self, length: int | None = None) -> list["Field"]:
        """A list's items. One value stands for a list of it."""
        items = list(self) if isinstance(self.value, list) else [self] * (1 if length is None else length)
        return items if length in (None, len(items)) else self.refuse(f"a list of {length}")


def read_json(path: Path) -> Field:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is far too large")
        return Field(typed_json.parse(path.read_bytes()), str(path))
    except ValueError as reason:
        raise ModelError(f"{path} is damaged, or is no JSON: {reason}.") from None
