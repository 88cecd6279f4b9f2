"""Turns the PTX that NVIDIA's OpenCL compiler makes for sm_90 into PTX for sm_90a. See signals.cl."""

import re

MARK = b"//sm_90a "


def retarget(ptx: bytes) -> bytes:
    ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx)
    ptx = re.sub(rb"(\.reqntid[^\n]*)", rb"\1\n.minnctapersm 1", ptx)  # setmaxnreg needs a known budget
    return ptx.replace(MARK, b"").replace(b"exit; //sm_90 only", b"")
