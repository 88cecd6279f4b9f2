"""U-Net segmentation through OpenCL.

The public API is what `__all__` lists. Every other module is internal.
"""

from typing import TYPE_CHECKING, Any

from unetcl.errors import DeviceError, InputError, ModelError, UnetclError

if TYPE_CHECKING:
    from unetcl.model import Model, from_torch, load

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "UnetclError",
    "__version__",
    "from_torch",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imports the model on first use, so that `import unetcl` loads no NumPy."""
    if name in ("Model", "from_torch", "load"):
        from unetcl import model

        return getattr(model, name)
    raise AttributeError(f"module 'unetcl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
