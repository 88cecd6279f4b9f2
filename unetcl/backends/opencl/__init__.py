"""The OpenCL backend: devices, programs, memory plans and kernel families."""
