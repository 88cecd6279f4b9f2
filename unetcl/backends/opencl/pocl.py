"""What PoCL needs before its first build."""

import ctypes
import shutil
from pathlib import Path
from typing import Any

_WHEEL = ("PoCL 3.0", "LLVM 14")
_CPU_NAME_OFFSET = 640  # of `llvm_cpu` in the wheel's device structure
_names: list[Any] = []  # PoCL keeps pointers to these


def prepare(device: Any) -> str | None:
    """Make a PoCL CPU device ready to build, or say why it cannot."""
    wheel = all(part in device.platform.version for part in _WHEEL)
    if wheel and not shutil.which("ld"):  # PoCL would abort the process
        return "PoCL needs a linker, and there is no `ld` on PATH. Install binutils."
    if device.version.endswith("-generic") and not (wheel and rename_cpu(device, "generic", _known_cpu())):
        return (
            "PoCL's compiler does not know this processor. "
            "Install a newer PoCL (pocl-opencl-icd, or pocl from conda-forge) or Intel's CPU runtime."
        )
    return None


def _known_cpu() -> str:
    """A processor that LLVM 14 knows, of the instruction set for which PoCL picks its built-ins here."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "skylake-avx512" if "avx512f" in flags else "haswell" if "avx2" in flags else "x86-64"


def rename_cpu(device: Any, old: str, new: str) -> bool:
    """Point the wheel's compiler at another processor name, in this process only.

    LLVM 14 calls newer processors "generic" and then refuses to build for them, and the wheel has no
    setting for the name. The field is changed only if it is seen to hold `old`.
    """
    field = ctypes.c_void_p.from_address(device.int_ptr + _CPU_NAME_OFFSET)
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:  # fails cleanly on a bad address
            memory.seek(field.value or 0)
            if memory.read(len(old) + 1) != old.encode() + b"\0":
                return False
    except (OSError, OverflowError, ValueError):
        return False
    _names.append(ctypes.create_string_buffer(new.encode()))
    field.value = ctypes.addressof(_names[-1])
    return True
