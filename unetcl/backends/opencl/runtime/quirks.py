"""What particular drivers need, or get wrong. No other module of the runtime knows a driver by name."""

import atexit
import ctypes
import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from unetcl.cache import has_room
from unetcl.cores import usable_cores

# With this off, one build of a kernel serves every launch size, and PoCL needs no compiler to load it.
SPECIALIZATION = "POCL_WORK_GROUP_SPECIALIZATION"
_WHEEL = ("PoCL 3.0", "LLVM 14")  # pyproject.toml pins it, since `rename_cpu` knows its memory
_CPU_TYPE = 2  # CL_DEVICE_TYPE_CPU
_CPU_NAME_OFFSET = 640  # of `llvm_cpu` in the wheel's device structure
_BEFORE_AVX512 = "znver3"  # what LLVM 14 and 15 call Zen 4, and so build no AVX-512 for
_THREAD_SETTINGS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")  # its old name and its new one
_SET_BY_LIBRARIES = ("PYOPENCL_HOME", "HWLOC_PLUGINS_PATH")  # by pyopencl and PoCL, for their own start
_SIGACTION_BYTES = 256  # more than any system's struct sigaction
_PTX_MARK = b"//sm_90a "
_ROLLED_MARK = b"//no more unrolling"
# A helper process is ended without a chance to tidy up, so it shares any scratch folder of this one.
helper_settings = {SPECIALIZATION: "0", "PYOPENCL_NO_CACHE": "1"}
_names: dict[int, Any] = {}  # of the renamed devices; PoCL keeps pointers to these


@contextmanager
def starting() -> Iterator[None]:
    """Settings for the drivers while they load, after which the environment is as it was. The user's win."""
    settings = {SPECIALIZATION: "0"}
    if not any(name in os.environ for name in _THREAD_SETTINGS):
        # Left alone, PoCL starts a thread for each core of the machine, whatever this process may use.
        settings |= dict.fromkeys(_THREAD_SETTINGS, str(usable_cores()))
    if sys.platform != "win32":
        settings |= _without_home()
    added = {name: value for name, value in settings.items() if name not in os.environ}
    # A program that has imported pyopencl has its variable already, and it stays.
    passing = [*added, *(name for name in _SET_BY_LIBRARIES if name not in os.environ)]
    os.environ.update(added)
    try:
        with keeping_signal_handlers():
            yield
    finally:
        for name in passing:
            os.environ.pop(name, None)
            os.unsetenv(name)


def _without_home() -> dict[str, str]:
    """Where they cannot keep their own caches, PoCL lists no device or aborts, and pyopencl raises."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    settings = {} if has_room(home / "pytools") else {"PYOPENCL_NO_CACHE": "1"}
    if not ("POCL_CACHE_DIR" in os.environ or has_room(home / "pocl")):
        import tempfile

        with suppress(OSError):
            scratch = tempfile.mkdtemp(prefix="unetcl-pocl-")
            settings["POCL_CACHE_DIR"] = helper_settings["POCL_CACHE_DIR"] = scratch
            atexit.register(_remove_scratch, scratch, os.getpid())
    return settings


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """LLVM, in a driver's compiler, takes over SIGUSR1, SIGQUIT and others, on which servers rely."""
    if sys.platform == "win32":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = []
    for number in range(1, 32):
        sigaction(number, None, action := ctypes.create_string_buffer(_SIGACTION_BYTES))
        saved.append((number, signal.getsignal(number), action))
    try:
        yield
    finally:
        for number, handler, action in saved:
            if signal.getsignal(number) is handler:  # or else the program has set a new one meanwhile
                sigaction(number, action, None)


def is_pocl_cpu(device: Any) -> bool:
    return bool(device.type & _CPU_TYPE) and "Portable Computing Language" in device.platform.name


def is_wheel(device: Any) -> bool:
    return is_pocl_cpu(device) and all(part in device.platform.version for part in _WHEEL)


def is_cpu(device: Any) -> bool:
    """Mesa's and Google's software renderers claim to be GPUs."""
    return bool(device.type & _CPU_TYPE) or _is_renderer(device)


def _is_renderer(device: Any) -> bool:
    return bool(re.search("llvmpipe|swiftshader|basic render", device.name, re.I))


def cpu_preference(device: Any) -> tuple[bool, int]:
    """The least is the best: a vendor's runtime, the newest PoCL, and last a graphics driver's renderer."""
    version = re.search(r"PoCL (\d+)", device.platform.version)
    return _is_renderer(device), -int(version[1]) if version else -99


def largest_group(device: Any) -> int:
    """Mesa's rusticl on llvmpipe reports 1024 for the device, and 32 for each kernel."""
    return min(device.max_work_group_size, 32) if "llvmpipe" in device.name else device.max_work_group_size


def group_limit(kernel: Any, device: Any) -> int:
    """The largest work-group of a built kernel. NVIDIA reports 256 for all, and runs larger ones."""
    if "cl_nv_device_attribute_query" in device.extensions:
        return device.max_work_group_size
    import pyopencl as cl

    return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)


def loads_quietly(device: Any) -> bool:
    """Whether loading a binary raises no warning and takes over no signal, so that any thread may do it."""
    return is_pocl_cpu(device)


def brings_header(file: str, device: Any) -> bool:
    """Whether kernels/cpu/builtins.cl stands in for the wheel's standard header, which is slow to parse."""
    return file.startswith("cpu/") and is_wheel(device)


def build_options(file: str, device: Any) -> list[str]:
    """Intel's processors take a hundred times as long over a denormal. Trained weights have some, and the
    spare rows of a register tile multiply whatever lay in their memory, such as small integers."""
    flushing = ["-cl-denorms-are-zero"] * file.startswith("cpu/")
    return flushing + ["-D_OPENCL_H_"] * brings_header(file, device)  # that header's include guard


def retargeted(binary: bytes) -> bytes:
    """NVIDIA's OpenCL compiler makes PTX for sm_90; `wgmma` needs sm_90a. See nvidia/only3x3/signals.cl."""
    if _PTX_MARK not in binary:
        return binary
    ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", binary)
    ptx = re.sub(rb"(\.reqntid[^\n]*)", rb"\1\n.minnctapersm 1", ptx)  # setmaxnreg needs a known budget
    # ptxas 13.0 can lose a loop's own pragma, and unrolling the products costs a twelfth of the speed.
    if _ROLLED_MARK in ptx:
        ptx = re.sub(rb"(\.address_size \d+)", rb'\1\n.pragma "nounroll";', ptx)
    return ptx.replace(_PTX_MARK, b"").replace(b"exit; //sm_90 only", b"")


def prepare(device: Any) -> str | None:
    """While the drivers are `starting`: make a device ready to build, or say why it cannot."""
    if not is_pocl_cpu(device):
        return None
    wheel = is_wheel(device)
    if wheel and not shutil.which("ld"):  # PoCL would abort the process
        return "PoCL needs a linker, and there is no `ld` on PATH. Install binutils."
    if device.version.endswith("-generic") and not (wheel and rename_cpu(device, "generic", _known_cpu())):
        return (
            "PoCL's compiler does not know this processor. "
            "Install a newer PoCL (pocl-opencl-icd, or pocl from conda-forge) or Intel's CPU runtime."
        )
    if wheel:
        _read_specialization()
        if "avx512f" in processor_flags():
            rename_cpu(device, _BEFORE_AVX512, _known_cpu())
    return None


def _read_specialization() -> None:
    """The wheel reads a setting at its first use and remembers it. This one's would be the first launch."""
    import pyopencl

    for library in Path(pyopencl.__file__).parent.glob(".libs/libpocl-*.so"):
        ctypes.CDLL(str(library)).pocl_get_bool_option(SPECIALIZATION.encode(), 1)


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
