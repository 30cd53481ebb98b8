"""The torch backend on an NVIDIA GPU: Triton kernels for the hot ops, and CUDA graphs for decode."""
