"""The tensor-core kernel for networks of 3×3 convolutions alone, kernels/nvidia/only3x3/network.cl."""
