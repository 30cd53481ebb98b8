"""The native backend: NumPy buffers and the C++ kernels."""
