"""U-Net segmentation through OpenCL.

The public API is what `__all__` lists. Every other module is internal.
"""

from unetcl.errors import DeviceError, InputError, ModelError, UnetclError

__version__ = "0.1.0"
__all__ = ["DeviceError", "InputError", "ModelError", "UnetclError", "__version__"]
