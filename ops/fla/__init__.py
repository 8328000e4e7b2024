"""flash-linear-attention's Triton kernels. It has its own for CUDA and for Ascend."""
