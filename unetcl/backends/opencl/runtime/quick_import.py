"""Imports pyopencl in two thirds of the usual time."""

import importlib
import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any


class _Metadata:
    """Stands in for importlib.metadata, which brings in the email, socket and zipfile packages."""

    def version(self, name: str) -> str:
        """From the name of the .dist-info folder beside the package, if there is exactly one."""
        spec, prefix, suffix = find_spec(name), f"{name}-", ".dist-info"
        beside = os.listdir(os.path.dirname(os.path.dirname(spec.origin))) if spec and spec.origin else []
        found = [entry for entry in beside if entry.startswith(prefix) and entry.endswith(suffix)]
        if len(found) == 1:
            return found[0].removeprefix(prefix).removesuffix(suffix)
        return importlib.import_module("importlib.metadata").version(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("importlib.metadata"), name)


@cache
def import_pyopencl() -> Any:
    """It and pytools each ask importlib.metadata for their own version, which is soon told."""
    stand_in, names = _Metadata(), vars(importlib)
    if "importlib.metadata" not in sys.modules:
        names["metadata"] = stand_in
    try:
        return importlib.import_module("pyopencl")
    finally:
        if names.get("metadata") is stand_in:
            del names["metadata"]
