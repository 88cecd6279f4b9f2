"""The NVIDIA tensor-core families, whose kernel is kernels/nvidia/network.cl."""
