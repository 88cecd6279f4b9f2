"""The errors that users see. Each message says what was found, what was needed and what to do."""


class UnetclError(Exception):
    """Base of every error that unetcl raises on purpose."""


class ModelError(UnetclError):
    """A model cannot be read, or is not supported."""


class InputError(UnetclError):
    """An image, an array or an option cannot be used."""


class DeviceError(UnetclError):
    """A device is missing or has failed."""


class ShapeError(ModelError):
    """A layer cannot take the shapes that reach it."""


class DeviceMemoryError(DeviceError):
    """The work does not fit on the device; smaller tiles or batches may."""
