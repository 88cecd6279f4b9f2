"""What PoCL needs before its first build."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from unetcl.cores import usable_cores

_WHEEL = ("PoCL 3.0", "LLVM 14")
WITHOUT_HEADER = "-D_OPENCL_H_"  # a build option: the include guard of the wheel's standard header
_CPU_TYPE = 2  # CL_DEVICE_TYPE_CPU
_CPU_NAME_OFFSET = 640  # of `llvm_cpu` in the wheel's device structure
_BEFORE_AVX512 = "znver3"  # what LLVM 14 and 15 call Zen 4, and so build no AVX-512 for
_THREAD_SETTINGS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")  # its old name and its new one
_names: dict[int, Any] = {}  # of the renamed devices; PoCL keeps pointers to these


@contextmanager
def starting() -> Iterator[None]:
    """Settings for PoCL, while it first lists its devices. The user's own settings win."""
    # One build of a kernel then serves every launch size, and its binary can be kept without another.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Left alone, PoCL starts a thread for each core of the machine, whatever this process may use.
    names = () if any(name in os.environ for name in _THREAD_SETTINGS) else _THREAD_SETTINGS
    os.environ.update(dict.fromkeys(names, str(usable_cores())))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)


def is_cpu(device: Any) -> bool:
    return bool(device.type & _CPU_TYPE) and "Portable Computing Language" in device.platform.name


def is_wheel(device: Any) -> bool:
    return is_cpu(device) and all(part in device.platform.version for part in _WHEEL)


def prepare(device: Any) -> str | None:
    """Make a PoCL CPU device ready to build, or say why it cannot."""
    wheel = is_wheel(device)
    if wheel and not shutil.which("ld"):  # PoCL would abort the process
        return "PoCL needs a linker, and there is no `ld` on PATH. Install binutils."
    if device.version.endswith("-generic") and not (wheel and rename_cpu(device, "generic", _known_cpu())):
        return (
            "PoCL's compiler does not know this processor. "
            "Install a newer PoCL (pocl-opencl-icd, or pocl from conda-forge) or Intel's CPU runtime."
        )
    if wheel and "avx512f" in processor_flags():
        rename_cpu(device, _BEFORE_AVX512, _known_cpu())
    return None


def vector_width(device: Any) -> int:
    """Floats in the registers that a prepared device's compiler uses, which may not be the widest."""
    narrowed = device.version.endswith(f"-{_BEFORE_AVX512}") and device.int_ptr not in _names
    return min(device.native_vector_width_float, 8) if narrowed else device.native_vector_width_float


@cache
def processor_flags() -> tuple[str, ...]:
    """The instruction sets of this processor, where Linux lists them."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((tuple(line.split()) for line in lines if line.startswith(("flags", "Features"))), ())
    return ()


def _known_cpu() -> str:
    """A processor that LLVM 14 knows, of the instruction set for which PoCL picks its built-ins here."""
    flags = processor_flags()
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
    _names[device.int_ptr] = ctypes.create_string_buffer(new.encode())
    field.value = ctypes.addressof(_names[device.int_ptr])
    return True
