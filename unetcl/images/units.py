"""Units of length and time, as ImageJ, OME and OME-Zarr spell them."""

MICROMETRES = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "µm": 1.0, "mm": 1e3, "cm": 1e4, "inch": 25400.0, "m": 1e6}
SECONDS = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nanosecond",
        1e-6: "us µs usec microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second seconds",
        60.0: "min minute minutes",
        3600.0: "h hr hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}
_SPELLINGS = {
    "pm": "picometer",
    "Å": "å angstrom \\u00c5",
    "nm": "nanometer",
    "µm": "um μm \\u00b5m micron micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "inch": "in",
    "m": "meter",
}


def length_unit(name: object) -> str | None:
    """The key of MICROMETRES that a file's name for a unit stands for."""
    spelt = str(name).strip().lower().replace("metre", "meter").removesuffix("s")
    return next((unit for unit, others in _SPELLINGS.items() if spelt in (unit, *others.split())), None)
