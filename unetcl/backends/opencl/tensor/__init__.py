"""The NVIDIA tensor-core families, whose kernel is kernels/gpu/tensor/network.cl."""
