"""Large gzip files: read with no second copy, and written on all cores."""

import io
import struct
from collections.abc import Iterable
from typing import BinaryIO

from zlib_ng import gzip_ng, zlib_ng

from unetcl.images.chunks import on_all_cores

_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # Deflate, with no name, time or system
_PART = 1 << 20  # bytes


def read_gzip(file: BinaryIO, offset: int, target: memoryview) -> int:
    """Fills the target with what lies at this offset once unpacked. Returns how many bytes there were."""
    file.seek(0)
    with gzip_ng.open(file) as stream:
        stream.seek(offset)
        found = sum(stream.readinto(target[at : at + _PART]) for at in range(0, len(target), _PART))
        stream.seek(0, io.SEEK_END)  # where the checksum is
    return found


def write_gzip(file: BinaryIO, contents: Iterable[bytes | memoryview]) -> None:
    """As pigz does: parts that are packed apart, and each end on a whole byte, join to one Deflate stream."""
    checksum = size = 0
    file.write(_HEADER)
    for data in contents:
        parts = [data[at : at + _PART] for at in range(0, len(data), _PART)]
        file.writelines(on_all_cores(_deflated, parts, len(data)))
        checksum, size = zlib_ng.crc32(data, checksum), size + len(data)
    file.write(_deflated(b"", zlib_ng.Z_FINISH) + struct.pack("<II", checksum, size % 2**32))


def _deflated(data: bytes | memoryview, ending: int = zlib_ng.Z_SYNC_FLUSH) -> bytes:
    deflate = zlib_ng.compressobj(2, wbits=-zlib_ng.MAX_WBITS)
    return deflate.compress(data) + deflate.flush(ending)
