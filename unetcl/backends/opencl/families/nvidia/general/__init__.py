"""The general tensor-core kernel, kernels/nvidia/general/network.cl: every block of any network."""
