"""The plain PyTorch backend, which is also the reference for every native operation."""
