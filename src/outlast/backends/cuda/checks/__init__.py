"""The self-check, which compares each part of the GPU's path with a plain one before it is trusted."""
