"""The torch backend on an NVIDIA card: Triton kernels for its hot operations, and CUDA graphs for decode."""
